import threading

from metaflow import FlowSpec, multinode, retry, step


class EndlessFlow(FlowSpec):
    @step
    def start(self):
        self.items = ["a", "b"]
        self.next(self.train, foreach="items")

    @retry(times=1)
    @multinode(framework="none", instance_type="p4d.24xlarge", queue_timeout=3600)
    @step
    def train(self):
        print("training")
        threading.Event().wait()
        self.next(self.join)

    @step
    def join(self, inputs):
        self.next(self.end)

    @step
    def end(self):
        pass


if __name__ == "__main__":
    EndlessFlow()
