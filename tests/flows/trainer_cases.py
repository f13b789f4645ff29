"""Short trainings that one gang of two nodes runs in turn, because its imports take longer than they do."""

import pickle
import sys
import types

import lightning
import pytorch_lightning
import torch
from accelerate import Accelerator
from metaflow import current
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from metaflow_extensions.multinode.gang.errors import GangError

# Otherwise Lightning's default logger has TensorBoard import TensorFlow.
sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")
X, Y = torch.randn(2, 16, 4, generator=torch.Generator().manual_seed(0))
ROWS = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]


class Line(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.dropout, self.layer = torch.nn.Dropout(dropout), torch.nn.Linear(4, 4)

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.mse_loss(self.layer(self.dropout(x)), labels)}


def weights(line):
    return line.layer.weight.flatten().tolist()


def descend(line, optimizer, batches):
    for _ in range(3):
        for batch in batches:
            optimizer.zero_grad()
            line(**batch)["loss"].backward()
            optimizer.step()


def alone():
    line = Line()
    descend(line, torch.optim.SGD(line.parameters(), lr=0.1), DataLoader(ROWS, 16))
    return weights(line)


def accelerate():
    line = Line()
    descend(*Accelerator().prepare(line, torch.optim.SGD(line.parameters(), lr=0.1), DataLoader(ROWS, 8)))
    return weights(line)


def hugging_face(folder, resume=None, loads_best=True):
    """Each step is the best so far, which other nodes learn only at the next one."""
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=8,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=loads_best,
        disable_tqdm=True,
    )
    Trainer(line := Line(), arguments, None, ROWS, ROWS).train(resume)
    return weights(line)


def fit(package, batches, dropout=0.0, resume=None, **options):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = Line(dropout)

        def training_step(self, batch):
            return self.line(**batch)

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = package.Trainer(strategy="ddp", num_nodes=2, devices=1, max_epochs=3, **quiet, **options)
    module = Module()
    torch.manual_seed(current.multinode.rank + 10 * bool(resume))
    trainer.fit(module, batches, DataLoader(ROWS, 8), ckpt_path=resume)
    return trainer


def whole_and_resumed(package, name, workers=0, **options):
    folder, ends = current.multinode.folder() / name, []
    for resume in (None, folder / "epoch=1.ckpt"):
        saver = package.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        batches = DataLoader(ROWS, 2, shuffle=True, num_workers=workers)
        trainer = fit(package, batches, 0.5, resume, callbacks=[saver], logger=False, **options)
        ends.append(weights(trainer.lightning_module.line))
    return ends


def refusal(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except GangError as error:
        return str(error)


def leave_checkpoints():
    """What an earlier start has saved."""
    for path in (
        "earlier/checkpoint-7/trainer_state.json",
        "earlier/lightning_logs/version_0/checkpoints/7.ckpt",
    ):
        (file := current.multinode.folder() / path).parent.mkdir(parents=True, exist_ok=True)
        file.touch()


def run_all():
    gang = current.multinode
    found = {"alone": alone(), "accelerate": accelerate(), "hugging_face": hugging_face(gang.folder() / "hf")}

    # The second time, the folder holds checkpoints of this very start, which no restart has to go on from.
    hugging_face(gang.folder() / "hf")
    for _ in range(2):
        trainer = fit(lightning, gang.loader(ROWS, 8, shuffle=False), default_root_dir=gang.folder())
    found["lightning"] = weights(trainer.lightning_module.line)
    (callback,) = [each for each in trainer.callbacks if type(each).__name__ == "GangCallback"]
    found["can_be_pickled"] = isinstance(pickle.loads(pickle.dumps(callback)), lightning.Callback)

    found["workers"] = whole_and_resumed(lightning.pytorch, "workers", workers=1)
    found["validation"] = whole_and_resumed(lightning.pytorch, "validation", check_val_every_n_epoch=2)
    found["old_name"] = whole_and_resumed(pytorch_lightning, "old_name")

    earlier = gang.folder() / "earlier"
    found["unused_hugging_face"] = refusal(hugging_face, earlier)
    found["unused_lightning"] = refusal(fit, lightning, DataLoader(ROWS, 2), default_root_dir=earlier)

    # A directory for each node stands for disks that are not shared.
    found["best_elsewhere"] = refusal(hugging_face, own := f"disk-{gang.node_rank}")
    resume = gang.folder() / "hf" / "checkpoint-1" if gang.is_main else None
    found["unlike_hugging_face"] = refusal(hugging_face, own, resume, loads_best=False)
    resume = gang.folder() / "workers" / "epoch=1.ckpt" if gang.is_main else None
    found["unlike_lightning"] = refusal(fit, lightning, DataLoader(ROWS, 2), resume=resume, logger=False)
    return found
