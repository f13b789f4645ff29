"""Lets moto's parser load under ANTLR 4.9, which Hydra and OmegaConf require.

Its tables are in the format of 4.10: the same numbers as before, but as a plain list, with no UUID in front
and only one section of sets. The code that runs on them is the same.
"""

from typing import Any

from antlr4.atn import ATNDeserializer as tables
from antlr4.Recognizer import Recognizer

NEWER_FORMAT = 4


def install() -> None:
    """Call before the parser is imported. Nothing else in this process uses ANTLR from then on."""
    if tables.SERIALIZED_VERSION >= NEWER_FORMAT:
        return

    def reset(reader: Any, numbers: list[int]) -> None:
        reader.data, reader.pos = numbers, 0

    tables.SERIALIZED_VERSION = NEWER_FORMAT
    tables.ATNDeserializer.reset = reset
    # Under the oldest UUID, it reads one section of sets.
    tables.ATNDeserializer.readUUID = lambda _: tables.BASE_SERIALIZED_UUID
    Recognizer.checkVersion = lambda *_: None
