"""Run an existing torchrun script, unchanged. The gang takes the place of torchrun.

python torchrun_script.py run --slope 3
"""

import json
import tempfile
from pathlib import Path

from metaflow import FlowSpec, Parameter, current, multinode, step


class TorchrunScriptFlow(FlowSpec):
    slope = Parameter("slope", default=2.0)

    @step
    def start(self):
        self.nodes = [0, 1]
        self.next(self.train, foreach="nodes")

    @multinode
    @step
    def train(self):
        gang = current.multinode
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "line.json")
            gang.run_script("fit_line.py", "--slope", self.slope, "--output", output)
            if gang.is_main:
                self.line = json.loads(output.read_text())
        self.next(self.join)

    @step
    def join(self, inputs):
        self.merge_artifacts(inputs)
        self.next(self.end)

    @step
    def end(self):
        print("y = {slope:.3f} x + {intercept:.3f}".format(**self.line))


if __name__ == "__main__":
    TorchrunScriptFlow()
