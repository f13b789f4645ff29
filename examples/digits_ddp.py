"""Train a digit classifier with DDP on 2 nodes x 2 ranks.

python digits_ddp.py run                 # processes on this machine
python digits_ddp.py run --with batch    # one AWS Batch multi-node job
"""

from metaflow import FlowSpec, Parameter, card, current, multinode, step


class DigitsFlow(FlowSpec):
    nodes = Parameter("nodes", default=2, help="How many nodes train together")
    epochs = Parameter("epochs", default=12)

    @step
    def start(self):
        from sklearn.datasets import load_digits
        from sklearn.model_selection import train_test_split

        images, labels = load_digits(return_X_y=True)
        self.train_x, self.test_x, self.train_y, self.test_y = train_test_split(
            images.astype("float32") / 16, labels, test_size=0.25, random_state=0
        )
        self.workers = list(range(self.nodes))
        self.next(self.train, foreach="workers")

    @card(type="multinode")
    @multinode(procs_per_node=2, instance_type="p4d.24xlarge")
    @step
    def train(self):
        import torch
        from torch import nn

        gang = current.multinode
        torch.manual_seed(0)
        model = gang.ddp(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        rows = torch.utils.data.TensorDataset(torch.tensor(self.train_x), torch.tensor(self.train_y))
        batches = gang.loader(rows, batch_size=32)

        for epoch in batches.epochs(self.epochs):
            for x, y in batches:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(x.to(gang.device)), y.to(gang.device))
                loss.backward()
                optimizer.step()
                gang.log(epoch=epoch + 1, loss=loss)

        if gang.is_main:
            self.model = model.module
        self.next(self.join)

    @step
    def join(self, inputs):
        self.merge_artifacts(inputs)
        self.next(self.end)

    @step
    def end(self):
        import torch

        predictions = self.model(torch.tensor(self.test_x)).argmax(dim=1).numpy()
        self.accuracy = float((predictions == self.test_y).mean())
        print(f"held-out accuracy: {self.accuracy:.3f}")


if __name__ == "__main__":
    DigitsFlow()
