"""Score the checkpoints of another flow while it trains. One that is being read is not pruned.

python elastic.py run --epochs 2000
python evaluate_checkpoints.py run --source ElasticFlow/RUN_ID/train
"""

import time

from metaflow import FlowSpec, Parameter, step

from metaflow_extensions.multinode import api


class EvaluateFlow(FlowSpec):
    source = Parameter("source", required=True, help="The gang, as FLOW/RUN_ID/STEP.")
    patience = Parameter("patience", default=60, help="Seconds without a new checkpoint after which to end.")

    @step
    def start(self):
        import torch
        from sklearn.datasets import load_digits
        from torch import nn

        images, labels = (torch.tensor(each[1500:]) for each in load_digits(return_X_y=True))
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
        self.accuracy, deadline = {}, time.monotonic() + self.patience
        while True:
            # The newest, so that an evaluation that is slower than training never falls behind.
            if api.list_checkpoints(self.source):
                steps = api.load_checkpoint(self.source, model=model)["steps"]
                if steps not in self.accuracy:
                    guesses = model(images.float() / 16).argmax(dim=1)
                    self.accuracy[steps] = (guesses == labels).float().mean().item()
                    print(f"step {steps}: held-out accuracy {self.accuracy[steps]:.3f}")
                    deadline = time.monotonic() + self.patience
            if time.monotonic() >= deadline:
                break
            time.sleep(5)
        self.next(self.end)

    @step
    def end(self):
        print(f"scored {len(self.accuracy)} checkpoints")


if __name__ == "__main__":
    EvaluateFlow()
