"""Population-based training with Ray Tune, where each trial is a Lightning DDP job across nodes.

After every epoch, the worst trials take over the weights of the best and vary their learning rate. A trial
that ends an epoch hands its ranks on to one that waits for room, which spares it the start of new processes.

python ray_pbt.py run --rates 0.001,0.5
"""

import os
import pickle
import socket
import tempfile
from pathlib import Path

import ray
from metaflow import FlowSpec, Parameter, current, multinode, step

RANKS = 2  # of each trial
BATCH = 160
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class Rank:
    """One process of a trial's DDP job."""

    def meeting_place(self):
        with socket.create_server((ray.util.get_node_ip_address(), 0)) as free:
            return free.getsockname()

    def join(self, rank, ip, port, x, y):
        import torch

        # Under torchrun's variables Lightning launches nothing. Each rank sees one GPU, so it is a node.
        variables = {"RANK": rank, "GROUP_RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": RANKS}
        variables |= {"MASTER_ADDR": ip, "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "pbt"}
        os.environ.update({name: str(value) for name, value in variables.items()})
        rows = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
        sampler = torch.utils.data.DistributedSampler(rows, RANKS, rank, shuffle=False)
        self.batches = torch.utils.data.DataLoader(rows, BATCH // RANKS, sampler=sampler)
        return ray.get_runtime_context().get_node_id()

    def train_epoch(self, weights, rate):
        import lightning
        import torch

        class Classifier(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weights = torch.nn.Parameter(torch.tensor(weights))

            def training_step(self, batch):
                x, y = batch
                loss = torch.nn.functional.cross_entropy(x @ self.weights, y)
                self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
                return loss

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=rate)

        model = Classifier()
        trainer = lightning.Trainer(strategy="ddp", num_nodes=RANKS, devices=1, max_epochs=1, **QUIET)
        trainer.fit(model, self.batches)
        return model.weights.detach().cpu().numpy(), trainer.callback_metrics["loss"].item()


def trainable():
    """The class is made in a function so that steps which do not need Tune do not import it."""
    from ray import tune

    class Trial(tune.Trainable):
        def setup(self, config, x, y, gpus):
            self.reset_config(config)
            actor = ray.remote(Rank).options(num_cpus=1, num_gpus=gpus)
            self.ranks = [actor.remote() for _ in range(RANKS)]
            ip, port = ray.get(self.ranks[0].meeting_place.remote())
            joins = [one.join.remote(rank, ip, port, x, y) for rank, one in enumerate(self.ranks)]
            self.nodes = ray.get(joins)

        def reset_config(self, config):
            self.state = {"weights": [[0.0] * 10] * 64, "lineage": []}
            return True

        def step(self):
            rate = self.config["rate"]
            epochs = [one.train_epoch.remote(self.state["weights"], rate) for one in self.ranks]
            weights, loss = ray.get(epochs)[0]
            self.state = {"weights": weights, "lineage": [*self.state["lineage"], (self.trial_id, rate)]}
            return {"loss": loss, "nodes": len(set(self.nodes))}

        def save_checkpoint(self, folder):
            Path(folder, "state").write_bytes(pickle.dumps(self.state))

        def load_checkpoint(self, folder):
            self.state = read_state(folder)

    return Trial


def read_state(folder):
    return pickle.loads(Path(folder, "state").read_bytes())


def shared_storage(local_folder):
    """Where all nodes reach the checkpoints: Metaflow's bucket if it has one, as on AWS it must."""
    import boto3
    from metaflow.metaflow_config import DATATOOLS_S3ROOT
    from pyarrow.fs import S3FileSystem

    if not DATATOOLS_S3ROOT:
        return {"storage_path": local_folder}
    s3 = S3FileSystem(
        region=boto3.Session().region_name, endpoint_override=os.environ.get("AWS_ENDPOINT_URL")
    )
    return {"storage_path": f"{DATATOOLS_S3ROOT.removeprefix('s3://')}/tune", "storage_filesystem": s3}


class PbtFlow(FlowSpec):
    rates = Parameter("rates", default="0.001,0.5", help="Each trial's first learning rate")
    epochs = Parameter("epochs", default=3)

    @step
    def start(self):
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        self.x, self.y = images[:1600].astype("float32") / 16, labels[:1600]
        self.nodes = [0, 1]
        self.next(self.search, foreach="nodes")

    @multinode(framework="ray")
    @step
    def search(self):
        from ray import tune

        # This body runs once, on the main node.
        ray.init()
        gpus = 1 if ray.cluster_resources().get("GPU", 0) >= RANKS else 0
        needs = tune.PlacementGroupFactory([{}] + [{"CPU": 1, "GPU": gpus}] * RANKS, strategy="SPREAD")
        scheduler = tune.schedulers.PopulationBasedTraining(
            time_attr="training_iteration",
            perturbation_interval=1,
            hyperparam_mutations={"rate": tune.loguniform(0.001, 1)},
            synch=True,  # trials are compared at the same epoch, even when they take turns on the nodes
        )
        with tempfile.TemporaryDirectory() as folder:
            results = tune.Tuner(
                tune.with_resources(tune.with_parameters(trainable(), x=self.x, y=self.y, gpus=gpus), needs),
                param_space={"rate": tune.grid_search([float(rate) for rate in self.rates.split(",")])},
                tune_config=tune.TuneConfig(
                    metric="loss", mode="min", scheduler=scheduler, reuse_actors=True
                ),
                run_config=tune.RunConfig(
                    name=current.pathspec.replace("/", "-"),
                    stop={"training_iteration": self.epochs},
                    verbose=0,
                    **shared_storage(folder),
                ),
            ).fit()
            if results.errors:
                raise results.errors[0]
            self.trials = []
            for result in results:
                with result.checkpoint.as_directory() as saved:
                    figures = {name: result.metrics[name] for name in ("trial_id", "loss", "nodes")}
                    self.trials.append(figures | read_state(saved))
        self.next(self.join)

    @step
    def join(self, inputs):
        self.merge_artifacts(inputs)
        self.next(self.end)

    @step
    def end(self):
        self.best = min(self.trials, key=lambda trial: trial["loss"])
        print(f"best loss {self.best['loss']:.3f}, with rates {[rate for _, rate in self.best['lineage']]}")


if __name__ == "__main__":
    PbtFlow()
