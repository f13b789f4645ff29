"""`framework="torch"`, with a library that a machine imports once, and not each rank of each round."""

from metaflow_extensions.multinode.api import Torch


class HuggingFace(Torch):
    preload = (*Torch.preload, "transformers.trainer", "transformers.models.gpt2.modeling_gpt2")


class Lightning(Torch):
    preload = (*Torch.preload, "lightning")


class Trainers(Torch):
    preload = (*Torch.preload, "transformers.trainer", "lightning", "pytorch_lightning")
