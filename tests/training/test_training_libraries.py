"""A library that rebuilds or wraps a loader neither divides its rows again nor loses its place."""

import itertools
import os
from unittest.mock import Mock

import pytest
import torch
from torch.utils.data import DataLoader
from training.ranks import run_ranks
from training.test_training_passes import ROWS, Reshuffled, Stream, read, trained
from training.test_training_samplers import everyones
from training.test_training_streams import Stateful

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.training import trainers
from metaflow_extensions.multinode.training.group import gather
from metaflow_extensions.multinode.training.loader import loader

pytestmark = pytest.mark.slow


class SizedStream(Reshuffled):
    def __len__(self):
        return len(self.rows)


def connect(topology, folder):
    folders = Mock(paths={"": folder}, shared={""}, was_restored=lambda _: False)
    calls = lambda _, value: gather(topology, value), lambda: False, Mock()
    trainers.connect(trainers.GangLink(topology, lambda *_: None, folders, *calls))


def check_place(topology, make, wrap):
    """The wrapped loader is stopped inside its second epoch."""
    whole, stopped, resumed = make(), make(), make()
    expected = [trained(whole) for _ in range(3)]
    wrapped = wrap(stopped)
    assert trained(wrapped) == expected[0] and everyones(topology, expected[0]) == list(ROWS)
    head = trained(wrapped, 2)
    wrapped = wrap(resumed)
    resumed.load_state_dict(stopped.state_dict())
    rest, last = (trained(wrapped) for _ in resumed.epochs(3))
    assert [head + rest, last] == expected[1:]


def with_accelerate(topology):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    from accelerate import Accelerator

    accelerator = Accelerator()
    for rows in ROWS, Reshuffled():
        check_place(topology, lambda rows=rows: loader(topology, rows, 2), accelerator.prepare)
    accelerator.gradient_accumulation_steps, steps = 4, []
    for _ in accelerator.prepare(loader(topology, ROWS, 2)):
        with accelerator.accumulate():
            steps.append(accelerator.sync_gradients)
    assert steps == [False, False, False, True, False, True]
    # A scheduler that is sized by this length would run out early, as Accelerate steps it once for each rank.
    len(sized := loader(topology, ROWS, 2))
    for batches in sized, loader(topology, ROWS, 2, train=False):
        with pytest.raises(GangError, match=r"Give prepare\(\) a plain DataLoader"):
            accelerator.prepare(batches)
    with pytest.raises(GangError, match="skip_first_batches"):
        read(accelerator.skip_first_batches(accelerator.prepare(loader(topology, Stream(), 2)), 1))


def test_accelerate_keeps_the_loader():
    run_ranks(with_accelerate)


def with_hugging_face(topology, folder):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    from transformers import Trainer, TrainingArguments

    connect(topology, folder)

    class Recorder(torch.nn.Linear):
        def forward(self, rows):
            seen.append(rows.tolist())
            return {"loss": self.weight.sum() + self.bias.sum()}

    def train(rows, start=None):
        options = {
            "max_steps": 9,
            "save_steps": 4,
            "report_to": "none",
            "disable_tqdm": True,
            "use_cpu": True,
        }
        trainer = Trainer(Recorder(1, 1), TrainingArguments(folder, **options))
        batches = loader(topology, rows, 4, collate_fn=lambda rows: {"rows": torch.tensor(rows)})
        trainer.get_train_dataloader = lambda: batches
        trainer.train(start)

    seen = []
    train(ROWS)
    train(ROWS, str(folder / "checkpoint-4"))
    assert seen[9:] == seen[4:9]
    with pytest.raises(GangError, match="Pass it as train_dataset"):
        train(Stream())


def test_hugging_face_resumes_in_the_epoch_in_which_it_saved(tmp_path):
    run_ranks(with_hugging_face, tmp_path)


def with_lightning(topology, folder):
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK=str(topology.rank), LOCAL_WORLD_SIZE="1")
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    connect(topology, folder)
    cluster = {"accelerator": "cpu", "strategy": "ddp", "num_nodes": 2, "devices": 1}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.level, self.seen = torch.nn.Parameter(torch.zeros(1)), []

        def training_step(self, rows):
            self.seen.append(read(rows if isinstance(rows, list) else [rows]))
            return self.level.sum()

        def validation_step(self, rows):
            pass

        def predict_step(self, rows):
            return rows

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches  # It starts the loaders before they are restored.
            return torch.optim.SGD(self.parameters())

    def fit(batches, path, start=None, **options):
        savers = [
            ModelCheckpoint(path, "{step}", save_top_k=-1, every_n_train_steps=1),
            ModelCheckpoint(path, "{epoch}", save_top_k=-1),
        ]
        trainer = lightning.Trainer(**cluster, **quiet, max_epochs=3, callbacks=savers, **options)
        trainer.fit(
            module := Recorder(), batches, DataLoader([0, 1]), ckpt_path=start and path / f"{start}.ckpt"
        )
        return module.seen

    makers = [
        lambda: loader(topology, ROWS, 4),
        lambda: loader(topology, Reshuffled(), 4),
        lambda: loader(topology, SizedStream(), 4),
        lambda: loader(topology, Stateful(ROWS[topology.rank :: 2]), 4, split="rank"),
        lambda: [loader(topology, ROWS, 4), loader(topology, range(16), 4)],
        lambda: [loader(topology, ROWS, 4), DataLoader(ROWS, 4)],
    ]
    for number, make in enumerate(makers):
        whole = fit(make(), path := folder / str(number))
        assert everyones(topology, [*itertools.chain(*(rows[:4] for rows in whole[3:6]))]) == list(ROWS)
        for start, steps in {"step=4": 4, "step=5": 5, "step=6": 6, "epoch=0": 3}.items():
            assert fit(make(), path, start) == whole[steps:], (number, start)

    # Batches of another size, as in a gang of another size.
    rest = fit(loader(topology, ROWS, 8), folder / "0", "step=1")[:1]
    assert rest == [read(loader(topology, ROWS, 4))[4:]]

    rest = fit(loader(topology, ROWS, 2), folder / "0", "step=3")
    assert everyones(topology, [*itertools.chain(*rest)]) == sorted([*ROWS, *ROWS])

    # The loaders are made anew for each epoch.
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return loader(topology, Reshuffled(), 4)

    def fit_anew(start=None):
        saver = ModelCheckpoint(folder / "anew", "{step}", save_top_k=-1, every_n_train_steps=1)
        options = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1, "accumulate_grad_batches": 2}
        trainer = lightning.Trainer(**cluster, **quiet, **options, callbacks=[saver])
        trainer.fit(module := Recorder(), Data(), ckpt_path=start and folder / f"anew/step={start}.ckpt")
        return module.seen, module.level.item()

    whole, level = fit_anew()
    assert [fit_anew(2), fit_anew(3)] == [(whole[3:], level), (whole[5:], level)]

    # Of a stream, Lightning has fetched the next batch when the loop reads the weight.
    class Weigher(Recorder):
        def training_step(self, rows):
            self.seen.append(self.trainer.train_dataloader.weight)
            return self.level.sum()

    for rows in range(7), Stream(range(7)):
        trainer = lightning.Trainer(**cluster, **quiet, max_epochs=1, enable_checkpointing=False)
        trainer.fit(module := Weigher(), loader(topology, rows, global_batch_size=3))
        assert module.seen == [[4 / 3, 4 / 3, 2], [2 / 3, 2 / 3, 0]][topology.rank]

    predicted = lightning.Trainer(**cluster, **quiet).predict(
        Recorder(), loader(topology, range(7), 2, train=False)
    )
    assert everyones(topology, read(predicted)) == list(range(7))
    fabric = lightning.Fabric(**cluster)
    fabric.launch()
    check_place(topology, makers[0], fabric.setup_dataloaders)


def test_lightning_goes_on_where_it_saved(tmp_path):
    run_ranks(with_lightning, tmp_path)
