"""Train on shards of different sizes, then score every row exactly once and in order.

Each node gets one shard from the foreach and divides it among its ranks. For training, `allow_uneven` lets
the loader repeat rows of the smaller shards, so that all ranks take the same number of steps. Those rows
then weigh more. For inference it never repeats one.

python batch_inference.py run --sizes 1000,601,1
"""

from metaflow import FlowSpec, Parameter, current, multinode, step


def make_model():
    from torch import nn

    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


class BatchInferenceFlow(FlowSpec):
    sizes = Parameter("sizes", default="1000,601", help="Rows in each shard; one node for each")
    epochs = Parameter("epochs", default=5)

    @step
    def start(self):
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        self.shards, first = [], 0
        for size in map(int, self.sizes.split(",")):
            rows = slice(first, first + size)
            self.shards.append((images[rows].astype("float32") / 16, labels[rows]))
            first += size
        self.next(self.train, foreach="shards")

    @multinode(procs_per_node=2)
    @step
    def train(self):
        import torch

        gang = current.multinode
        shard = torch.utils.data.TensorDataset(*map(torch.tensor, self.input))
        torch.manual_seed(0)
        model = gang.ddp(make_model())
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        batches = gang.loader(shard, batch_size=32, split="node", allow_uneven=True)
        for _ in batches.epochs(self.epochs):
            for x, y in batches:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x.to(gang.device)), y.to(gang.device)).backward()
                optimizer.step()
        if gang.is_main:
            self.weights = gang.full_state_dict(model)
        self.next(self.trained)

    @step
    def trained(self, inputs):
        self.merge_artifacts(inputs)
        self.next(self.split)

    @step
    def split(self):
        self.next(self.predict, foreach="shards")

    @multinode(procs_per_node=2)
    @step
    def predict(self):
        import torch

        gang = current.multinode
        model = make_model().to(gang.device).eval()
        model.load_state_dict(self.weights)
        images, _ = self.input
        mine = []
        with torch.no_grad():
            for x in gang.loader(images, batch_size=256, train=False, split="node"):
                mine += model(x.to(gang.device)).softmax(dim=1).tolist()
        # Ranks hold contiguous runs of rows, so rank order is row order.
        parts = gang.gather((gang.node_rank, mine))
        self.scores = [row for node, part in parts if node == gang.node_rank for row in part]
        self.next(self.join)

    @step
    def join(self, inputs):
        self.scores = [row for node in inputs for row in node.scores]
        self.merge_artifacts(inputs)
        self.next(self.end)

    @step
    def end(self):
        labels = [label for _, labels in self.shards for label in labels]
        right = sum(row.index(max(row)) == label for row, label in zip(self.scores, labels, strict=True))
        self.accuracy = float(right / len(labels))
        print(f"scored {len(labels)} rows, with accuracy {self.accuracy:.3f}")


if __name__ == "__main__":
    BatchInferenceFlow()
