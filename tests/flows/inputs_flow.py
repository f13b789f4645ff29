"""What a rank can read, and what its node stores."""

import json

from metaflow import Config, FlowSpec, IncludeFile, Parameter, current, multinode, step

from metaflow_extensions.multinode.api import rank_values


class InputsFlow(FlowSpec):
    rate = Parameter("rate", default=0.5)
    text = IncludeFile("text", default=__file__)
    settings = Config("settings", default_value={"depth": 3})

    @step
    def start(self):
        self.only_read = {"x", "y", "z", "w"}  # pickles differently from process to process
        self.changed = []
        self.replaced = "parent"
        self.shards = ["a", "b", "c"]
        self.next(self.train, foreach="shards")

    @multinode(procs_per_node=2, framework="none")
    @step
    def train(self):
        gang, parallel = current.multinode, current.parallel
        seen = {
            "rank": gang.rank,
            "item": [self.input, self.index],
            "given": [self.rate, self.settings.depth, "InputsFlow" in self.text, len(self.only_read)],
            "parallel": [parallel.main_ip, parallel.num_nodes, parallel.node_index],
            "task": current.pathspec,
        }
        print("RANK", json.dumps(seen))
        self.by_all, self.count = gang.rank, 5
        if gang.local_rank == 1:
            self.by_second = gang.rank
            self.changed.append(gang.rank)
        if gang.is_main:
            self.replaced = "main"
            self.by_main = "model"
        self.next(self.join)

    @step
    def join(self, inputs):
        differing = ["by_all", "by_second", "changed", "replaced"]
        given = {name: [rank_values(node, name) for node in inputs] for name in (*differing, "count")}
        print("RESULT", json.dumps(given))
        print("PLAIN", json.dumps([[node.by_second, node.changed, node.count] for node in inputs]))
        print("ITEMS", json.dumps([[node.input, node.index] for node in inputs]))
        self.merge_artifacts(inputs, exclude=differing)
        self.next(self.end)

    @step
    def end(self):
        pass


if __name__ == "__main__":
    InputsFlow()
