"""Train with DeepSpeed's ZeRO, with no `deepspeed` launcher and no hostfile.

python deepspeed_zero.py run
python deepspeed_zero.py run --stage 3
"""

from metaflow import FlowSpec, Parameter, current, multinode, step


def make_model():
    import torch

    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Tanh(), torch.nn.Linear(32, 10))


class DeepSpeedFlow(FlowSpec):
    stage = Parameter("stage", default=2, help="ZeRO shards the optimizer (1), gradients (2) and weights (3)")
    epochs = Parameter("epochs", default=3)

    @step
    def start(self):
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        self.x, self.y = images[:1600].astype("float32") / 16, labels[:1600]
        self.nodes = [0, 1]
        self.next(self.train, foreach="nodes")

    @multinode
    @step
    def train(self):
        import deepspeed
        import torch

        gang = current.multinode
        # On the CPU, DeepSpeed would first compile an operator that only its inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        config = {
            "train_batch_size": 160,
            "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
            "gradient_clipping": 0,
            "zero_optimization": {"stage": self.stage, "reduce_bucket_size": 10_000},
        }
        model = make_model()
        engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
        rows = torch.utils.data.TensorDataset(torch.tensor(self.x), torch.tensor(self.y))
        batches = gang.loader(rows, engine.train_micro_batch_size_per_gpu(), shuffle=False)
        for _ in batches.epochs(self.epochs):
            for x, y in batches:
                loss = torch.nn.functional.cross_entropy(engine(x.to(gang.device)), y.to(gang.device))
                engine.backward(loss)
                engine.step()
                gang.log(loss=loss)
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            self.weights = {name: weights.cpu().clone() for name, weights in model.state_dict().items()}
        self.next(self.join)

    @step
    def join(self, inputs):
        self.weights = inputs[0].weights
        self.merge_artifacts(inputs)
        self.next(self.end)

    @step
    def end(self):
        import torch

        model = make_model()
        model.load_state_dict(self.weights)
        print(f"training accuracy: {(model(torch.tensor(self.x)).argmax(1).numpy() == self.y).mean():.3f}")


if __name__ == "__main__":
    DeepSpeedFlow()
