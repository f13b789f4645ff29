"""Train with PyTorch Lightning, which keeps its own checkpoints and logs, and launches nothing.

After a restart, a retry or `resume`, training goes on from the last checkpoint.

python lightning_ddp.py run
python lightning_ddp.py card view train
"""

from metaflow import FlowSpec, Parameter, card, current, multinode, retry, step

from metaflow_extensions.multinode.api import download_folder


def classifier():
    """The class is made in a function so that steps which do not need Lightning do not import it."""
    import lightning
    from torch import nn, optim

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", nn.functional.cross_entropy(self.layers(batch[0]), batch[1]), sync_dist=True)

        def configure_optimizers(self):
            return optim.Adam(self.parameters(), lr=0.05)

    return Classifier


class LightningFlow(FlowSpec):
    epochs = Parameter("epochs", default=6)

    @step
    def start(self):
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        rows = list(zip(images.astype("float32") / 16, labels, strict=True))
        self.rows, self.held_out = rows[:1600], rows[1600:1792]
        self.nodes = [0, 1]
        self.next(self.train, foreach="nodes")

    @card(type="multinode")
    @retry(times=1, minutes_between_retries=0)
    @multinode(max_restarts=1)
    @step
    def train(self):
        import lightning
        from lightning.pytorch.callbacks import ModelCheckpoint
        from lightning.pytorch.loggers import CSVLogger
        from torch.utils.data import DataLoader

        gang = current.multinode
        lightning.seed_everything(0)
        best = ModelCheckpoint(gang.folder() / "checkpoints", filename="best", monitor="val_loss")
        last = ModelCheckpoint(gang.folder() / "checkpoints", save_last=True)
        trainer = lightning.Trainer(
            strategy="ddp",
            num_nodes=gang.num_nodes,
            devices=gang.local_world_size,
            accelerator=gang.device.type,
            max_epochs=self.epochs,
            callbacks=[best, last],
            logger=CSVLogger(gang.folder(), name="logs"),
            log_every_n_steps=5,
            enable_progress_bar=False,
        )
        batches = DataLoader(self.rows, 80, shuffle=True)
        trainer.fit(classifier()(), batches, DataLoader(self.held_out, 32), ckpt_path="last")
        self.best_loss = best.best_model_score.item()
        self.next(self.join)

    @step
    def join(self, inputs):
        import torch

        path = download_folder(inputs[0]) / "checkpoints" / "best.ckpt"
        model = classifier().load_from_checkpoint(path, map_location="cpu").eval()
        x, y = torch.utils.data.default_collate(inputs[0].held_out)
        self.loss = torch.nn.functional.cross_entropy(model.layers(x), y).item()
        self.best_loss = inputs[0].best_loss
        self.next(self.end)

    @step
    def end(self):
        print(f"held-out loss: {self.loss:.4f}, and the best in training: {self.best_loss:.4f}")


if __name__ == "__main__":
    LightningFlow()
