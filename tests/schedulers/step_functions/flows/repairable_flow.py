import os

from metaflow import FlowSpec, current, multinode, retry, step


class RepairableFlow(FlowSpec):
    """The first gang needs its retry. The second fails until REPAIRED is set."""

    @step
    def start(self):
        self.items = ["a", "b"]
        self.next(self.prepare, foreach="items")

    @retry(times=1)
    @multinode(framework="none")
    @step
    def prepare(self):
        print(f"preparing {self.input} in attempt {current.retry_count}")
        if current.retry_count == 0 and self.input == "b":
            raise OSError("a passing fault")
        self.prepared = self.input.upper()
        self.next(self.gather)

    @step
    def gather(self, inputs):
        self.shards = [each.prepared for each in inputs]
        self.next(self.split)

    @step
    def split(self):
        self.next(self.train, foreach="shards")

    @multinode(framework="none")
    @step
    def train(self):
        if self.input == "B" and "REPAIRED" not in os.environ:
            raise ValueError("shard B is corrupt")
        self.trained = self.input * 2
        self.next(self.join)

    @step
    def join(self, inputs):
        self.models = [each.trained for each in inputs]
        self.next(self.end)

    @step
    def end(self):
        pass


if __name__ == "__main__":
    RepairableFlow()
