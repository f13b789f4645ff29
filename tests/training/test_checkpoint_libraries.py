"""Checkpoints of other libraries' models, optimizers and schedulers."""

import pytest
import torch
from training.ranks import assert_same, run_ranks

from metaflow_extensions.multinode.storage.checkpoints.history import History
from metaflow_extensions.multinode.training.checkpoint import Checkpoints, DirectoryStore, load_checkpoint
from metaflow_extensions.multinode.training.checkpoint.export import export
from metaflow_extensions.multinode.training.parallel import ddp, full_state_dict, shard

pytestmark = pytest.mark.slow

KINDS = "fsdp", "accelerate"


def language_model(seed):
    """It has tied embeddings and dropout."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))


def resume_language_model(topology, path, kind):
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer
    from accelerate.scheduler import AcceleratedScheduler
    from transformers import Adafactor, get_linear_schedule_with_warmup

    def build(seed, order):
        model = (shard if kind == "fsdp" else ddp)(topology, language_model(seed))
        groups = [
            {"params": [p for p in model.parameters() if p.ndim > 1][::order], "weight_decay": 0.1},
            {"params": [p for p in model.parameters() if p.ndim == 1][::order], "lr": 0.05},
        ][::order]
        if kind == "fsdp":
            optimizer = torch.optim.AdamW(groups, lr=0.01)
        else:
            optimizer = Adafactor(groups, lr=0.01, relative_step=False)
        scheduler = get_linear_schedule_with_warmup(optimizer, 1, 9)
        if kind == "accelerate":
            Accelerator(cpu=True)
            optimizer = AcceleratedOptimizer(optimizer)
            scheduler = AcceleratedScheduler(scheduler, optimizer, step_with_optimizer=False)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def train(model, optimizer, scheduler):
        for _ in range(2):
            tokens = torch.randint(32, (2, 8)).roll(topology.rank)
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            scheduler.step()
        return full_state_dict(topology, model)

    first, second = build(0, 1), build(1, -1)
    saved = train(**first)
    Checkpoints(topology, DirectoryStore(path)).save(**first)
    expected = train(**first)
    Checkpoints(topology, DirectoryStore(path)).restore(**second)
    assert_same(train(**second), expected)
    return saved


def resume_each_kind(topology, path):
    return {kind: resume_language_model(topology, path / kind, kind) for kind in KINDS}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained")
    weights, _ = run_ranks(resume_each_kind, path)
    return {kind: (DirectoryStore(path / kind), weights[kind]) for kind in KINDS}


@pytest.mark.parametrize("kind", KINDS)
def test_a_hugging_face_model_carries_on_exactly_with_its_groups_reversed(trained, tmp_path, kind):
    store, saved = trained[kind]
    load_checkpoint(store, model=(model := language_model(2)))
    assert_same(dict(model.state_dict()), saved)
    assert model.lm_head.weight is model.transformer.wte.weight

    from transformers import AutoModelForCausalLM

    folder = export(History([store]), tmp_path / "export", "model", "safetensors")
    model, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()) and model.config.architectures == ["GPT2LMHeadModel"]
    assert_same(dict(model.state_dict()), saved)
    assert model.lm_head.weight is model.transformer.wte.weight
