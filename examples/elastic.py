"""Train a digit classifier on the nodes at hand: four, or as few as two. The weights are the same.

python elastic.py run
python elastic.py run --epochs 500    # time to kill the process that ps shows as "multinode node 3"
"""

from metaflow import FlowSpec, Parameter, current, multinode, step


class ElasticFlow(FlowSpec):
    epochs = Parameter("epochs", default=6)

    @step
    def start(self):
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        rows = list(zip(images.astype("float32") / 16, labels, strict=True))
        self.rows, self.held_out = rows[:1500], rows[1500:]
        self.nodes = list(range(4))
        self.next(self.train, foreach="nodes")

    @multinode(min_nodes=2, max_restarts=5)
    @step
    def train(self):
        import torch
        from torch import nn

        gang = current.multinode
        torch.manual_seed(0)
        model = gang.ddp(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
        batches = gang.loader(self.rows, global_batch_size=128)
        state = {"model": model, "optimizer": optimizer, "batches": batches}
        steps = gang.restore(**state).get("steps", 0)

        for epoch in batches.epochs(self.epochs):
            for x, y in batches:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(x.to(gang.device)), y.to(gang.device))
                (loss * batches.weight).backward()
                optimizer.step()
                steps += 1
                gang.log(steps, epoch=epoch + 1, loss=loss, nodes=gang.num_nodes)
                # A longer training would ask gang.checkpoint_due(). A smaller gang also grows back here.
                if steps % 20 == 0:
                    gang.checkpoint(**state, steps=steps)

        if gang.is_main:
            self.model, self.last_size = model.module.cpu(), gang.num_nodes
        self.next(self.join)

    @step
    def join(self, inputs):
        import torch

        self.merge_artifacts(inputs)
        x, y = torch.utils.data.default_collate(self.held_out)
        self.accuracy = (self.model(x).argmax(dim=1) == y).float().mean().item()
        self.next(self.end)

    @step
    def end(self):
        print(f"held-out accuracy: {self.accuracy:.3f}, on {self.last_size} nodes at the end")


if __name__ == "__main__":
    ElasticFlow()
