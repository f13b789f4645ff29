"""Train and serve a layer that is too large for one GPU.

Each pair of ranks in a node splits the wide layer between them, and FSDP2 shards those halves across
the pairs. Between steps a rank holds its share only.

python tensor_parallel.py run
python tensor_parallel.py run --offload    # keep the shards in host memory
"""

from metaflow import FlowSpec, Parameter, current, multinode, step


def make_model(width):
    import torch
    from torch import nn

    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10, bias=False))


class TensorParallelFlow(FlowSpec):
    width = Parameter("width", default=2048, help="Units of the wide layer")
    steps = Parameter("steps", default=20)
    offload = Parameter("offload", is_flag=True, default=False, help="Let host memory hold the shards")

    @step
    def start(self):
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        x, y = images.astype("float32") / 16, labels
        self.train_x, self.train_y, self.test_x, self.test_y = x[:1280], y[:1280], x[1280:], y[1280:]
        self.nodes = [0, 1]
        self.next(self.train, foreach="nodes")

    @multinode(procs_per_node=2)
    @step
    def train(self):
        import torch
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        gang = current.multinode
        mesh = gang.mesh(dp=-1, tp=2)
        model = make_model(self.width)
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        model = gang.shard(model, mesh=mesh, cpu_offload=self.offload)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

        # Both ranks of a pair must see the same rows, so only the mesh's dp dimension splits them.
        rows = torch.utils.data.TensorDataset(torch.tensor(self.train_x), torch.tensor(self.train_y))
        batches = gang.loader(rows, batch_size=len(rows), shuffle=False, mesh=mesh)
        for _ in batches.epochs(self.steps):
            for x, y in batches:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x.to(gang.device)), y.to(gang.device)).backward()
                optimizer.step()

        held = gang.gather(sum(parameter.to_local().numel() for parameter in model.parameters()))
        weights = gang.full_state_dict(model, main_only=True)
        # A sharded model communicates in its forward pass, so all ranks take part in inference too.
        with torch.no_grad():
            logits = model(torch.tensor(self.test_x, device=gang.device)).cpu().numpy()
        if gang.is_main:
            self.parameters_held, self.weights, self.logits = held, weights, logits
        self.next(self.join)

    @step
    def join(self, inputs):
        self.merge_artifacts(inputs)
        self.next(self.end)

    @step
    def end(self):
        print(f"parameters held by each rank: {self.parameters_held}")
        print(f"held-out accuracy: {(self.logits.argmax(axis=1) == self.test_y).mean():.3f}")


if __name__ == "__main__":
    TensorParallelFlow()
