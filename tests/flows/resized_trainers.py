"""Trainings whose settings are for three nodes, and which a gang makes or resumes at each of its sizes."""

from contextlib import contextmanager
from dataclasses import replace

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from metaflow import current
from torch.utils.data import DataLoader, WeightedRandomSampler
from trainer_cases import Line, refusal, weights
from transformers import Trainer, TrainingArguments

from metaflow_extensions.multinode.training import trainers

# An epoch has three steps. The last is short, and has rows that fill it up.
X, Y = torch.randn(2, 55, 4, generator=torch.Generator().manual_seed(0))
ROWS = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
# Each is a place in the loop at which Lightning saves, and what else changes how it counts.
LIGHTNING = {
    "steps": ({"every_n_train_steps": 2}, {}),  # 4 is inside an epoch, and 6 at its end
    "epochs": ({"save_on_train_epoch_end": True}, {}),
    "validation": ({"save_on_train_epoch_end": False}, {"val_check_interval": 0.6}),  # inside a step
    "ends": ({"save_on_train_epoch_end": False}, {}),
    "max_steps": ({"save_on_train_epoch_end": True}, {"max_epochs": None, "max_steps": 9}),
}


@contextmanager
def linked(**changes):
    link = trainers._link
    trainers._link = replace(link, **changes)
    try:
        yield
    finally:
        trainers._link = link


def hugging_face(name, resume=None, **options):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "save_steps": 2} | options
    folder = current.multinode.folder()
    arguments = TrainingArguments(
        folder / name, optim="sgd", learning_rate=0.3, disable_tqdm=True, **settings
    )
    Trainer(line := Line(), arguments, None, ROWS).train(resume and str(folder / resume))
    assert arguments.gradient_accumulation_steps == settings["gradient_accumulation_steps"]
    return weights(line)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = Line()

    def training_step(self, batch):
        return self.line(**batch)

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.3)
        rates = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": rates, "interval": "step"}]


def fit(name, resume=None, batches=None, saving=None, **options):
    gang = current.multinode
    saver = ModelCheckpoint(gang.folder() / name, "{step}", save_top_k=-1, **saving or {})
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    cluster = {"strategy": "ddp", "num_nodes": gang.num_nodes, "devices": 1}
    settings = {"max_epochs": 3, "accumulate_grad_batches": 4} | options
    trainer = lightning.Trainer(**cluster, **quiet, **settings, callbacks=[saver])
    batches = batches or DataLoader(ROWS, 2, num_workers=name.startswith("steps"))
    trainer.fit(
        module := Module(), batches, DataLoader(ROWS[:1]), ckpt_path=resume and gang.folder() / resume
    )
    assert trainer.accumulate_grad_batches == settings["accumulate_grad_batches"]
    return weights(module.line)


def whole_steps():
    return current.multinode.loader(ROWS, global_batch_size=6, drop_last=True)


def without_min_nodes():
    with linked(topology=replace(trainers._link.topology, sizes=())):
        return {
            "hugging_face": hugging_face("fixed_hf"),
            "lightning": fit("fixed"),
            "loader": fit("fixed_loader", batches=whole_steps()),
        }


def from_the_start():
    found = {"hugging_face": [hugging_face("hf")]}
    found["lightning"] = [fit(name, saving=saving, **rest) for name, (saving, rest) in LIGHTNING.items()]
    found["loader"] = [fit("loader", batches=whole_steps(), saving={"every_n_train_steps": 4})]
    return found


def resumed():
    gang = current.multinode
    size = gang.num_nodes
    found = {"hugging_face": [hugging_face(f"hf{size}", f"hf/checkpoint-{step}") for step in (4, 6)]}
    found["lightning"] = [
        fit(f"{name}{size}", f"{name}/step={step}.ckpt", saving=saving, **rest)
        for (name, (saving, rest)), steps in zip(
            LIGHTNING.items(), [(4, 6), (3,), (4,), (3,), (3,)], strict=True
        )
        for step in steps
    ]
    found["loader"] = [fit(f"loader{size}", "loader/step=4.ckpt", whole_steps())]
    return found


def places_to_grow():
    """How often each Trainer offers it, and the weights after a resume from what Lightning then stores."""
    offers, offer = [], trainers._link.offer_to_grow

    def accept(store):
        offers.append(offer(store))
        store()

    with linked(offer_to_grow=accept):
        hugging_face("grows_hf", save_steps=3)
        first = len(offers)
        fit("grows")
    return [first, len(offers) - first, fit("grown", "grows/last.ckpt")]


def refusals():
    gang, sampler = current.multinode, WeightedRandomSampler([1] * 55, 55)
    return [
        refusal(hugging_face, "no", "hf/checkpoint-4", per_device_train_batch_size=6),
        refusal(fit, "no", "steps/step=4.ckpt", DataLoader(ROWS, 6)),
        refusal(hugging_face, "no", ignore_data_skip=True),
        refusal(hugging_face, "no", accelerator_config={"use_seedable_sampler": False}),
        refusal(fit, "no", batches=DataLoader(ROWS, 2, sampler=sampler)),
        refusal(fit, "no", limit_train_batches=1),
        refusal(fit, "no", batches=gang.loader(ROWS, global_batch_size=6)),
    ]
