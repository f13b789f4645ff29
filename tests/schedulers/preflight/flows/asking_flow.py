"""A gang whose options come from the environment."""

import json
import os
import platform
import sys

from metaflow import FlowSpec, current, environment, multinode, step

OPTIONS = {"framework": "none"} | json.loads(os.environ.get("OPTIONS", "{}"))

if os.environ.get("ODD_PYTHON") and "--split-index 1" in " ".join(sys.argv):
    platform.python_version = lambda: "3.0.1"
if os.environ.get("CPU_ONLY_TORCH") and "torch" in sys.modules:
    sys.modules["torch"].version.cuda = None


class AskingFlow(FlowSpec):
    @step
    def start(self):
        self.items = list(range(int(os.environ.get("NODES", "2"))))
        self.next(self.work, foreach="items")

    @environment(vars={"OPTIONS": json.dumps(OPTIONS)} | json.loads(os.environ.get("NODE_VARIABLES", "{}")))
    @multinode(**OPTIONS)
    @step
    def work(self):
        print("RESULT", json.dumps([current.multinode.node_rank, os.environ.get("AWS_BATCH_JQ_NAME")]))
        self.next(self.join)

    @step
    def join(self, inputs):
        self.next(self.end)

    @step
    def end(self):
        pass


if __name__ == "__main__":
    AskingFlow()
