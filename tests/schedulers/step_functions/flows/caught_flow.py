import json
import threading

from metaflow import FlowSpec, catch, current, multinode, retry, step, timeout


class CaughtFlow(FlowSpec):
    """The first attempt raises, and the second never ends."""

    @step
    def start(self):
        self.items = ["a", "b"]
        self.next(self.train, foreach="items")

    @catch(var="problem")
    @retry(times=1)
    @timeout(hours=1)
    @multinode(framework="none")
    @step
    def train(self):
        print(f"in attempt {current.retry_count}")
        if current.retry_count == 0 and self.input == "b":
            raise OSError("a passing fault")
        threading.Event().wait()
        self.next(self.join)

    @step
    def join(self, inputs):
        print("RESULT", json.dumps([[each.input, each.problem.type] for each in inputs]))
        self.next(self.end)

    @step
    def end(self):
        pass


if __name__ == "__main__":
    CaughtFlow()
