"""Four ranks read an artifact of BENCH_MB, or print BENCH_LINES lines.

Without BENCH_GANG they are the four tasks of an ordinary foreach.
"""

import os

import work
from metaflow import FlowSpec, multinode, step

MEGABYTES, LINES = (int(os.environ.get(f"BENCH_{name}", 0)) for name in ("MB", "LINES"))
IS_GANG = os.environ["BENCH_GANG"] == "True"
gang_or_not = multinode(procs_per_node=4, framework="none") if IS_GANG else lambda function: function


class SizesFlow(FlowSpec):
    @step
    def start(self) -> None:
        import numpy

        self.given = numpy.resize(numpy.arange(1000, dtype="uint8"), MEGABYTES * 10**6)
        self.nodes = [0] if IS_GANG else [0, 1, 2, 3]
        self.next(self.train, foreach="nodes")

    @gang_or_not
    @step
    def train(self) -> None:
        work.note("body")
        self.given.sum(dtype="uint8")
        work.note("read")
        for i in range(LINES // 4):
            print("line", i, "of an ordinary training log")
        if MEGABYTES:
            work.wait_until_measured()
        self.next(self.join)

    @step
    def join(self, inputs: object) -> None:
        self.next(self.end)

    @step
    def end(self) -> None:
        work.note("end")


if __name__ == "__main__":
    SizesFlow()
