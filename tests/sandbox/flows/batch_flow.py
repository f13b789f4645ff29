import metaflow
from metaflow import FlowSpec, batch, current, retry, step


class BatchFlow(FlowSpec):
    @batch
    @retry(times=1, minutes_between_retries=0)
    @step
    def start(self):
        if current.retry_count == 0:
            raise RuntimeError("the first attempt fails")
        self.attempt = current.retry_count
        print("Metaflow is at", metaflow.__file__)
        self.next(self.end)

    @step
    def end(self):
        print("made in attempt", self.attempt)


if __name__ == "__main__":
    BatchFlow()
