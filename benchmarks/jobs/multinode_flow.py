import os

import long_training
import work
from metaflow import FlowSpec, current, multinode, retry, step


class MultinodeFlow(FlowSpec):
    @step
    def start(self) -> None:
        self.nodes = list(range(int(os.environ["BENCH_NODES"])))
        work.note("parent_end")
        self.next(self.train, foreach="nodes")

    @retry(times=int(os.environ.get("BENCH_RETRIES", 0)), minutes_between_retries=0)
    @multinode(
        procs_per_node=int(os.environ["BENCH_RANKS"]),
        max_restarts=int(os.environ.get("BENCH_RESTARTS", 0)),
        spare_nodes=int(os.environ.get("BENCH_SPARES", 0)),
    )
    @step
    def train(self) -> None:
        if with_gang := getattr(long_training, os.environ["BENCH_WORK"], None):
            with_gang(current.multinode)
        else:
            work.main(current.multinode.log)
        self.next(self.join)

    @step
    def join(self, inputs: object) -> None:
        self.next(self.end)

    @step
    def end(self) -> None:
        pass


if __name__ == "__main__":
    MultinodeFlow()
