"""What may be done to a Hugging Face stream without changing its rows.

A stage such as skip() picks rows by their place. It picks others, even held-out ones, once the files are
read by a worker, even a single one, or `set_epoch` has reordered what comes before it.
"""

import re
from typing import Any

_BY_ROW = re.compile(
    r"(|Arrow|RebatchedArrow|Mapped|Filtered|Formatted|BufferShuffled|InterleavedShards)ExamplesIterable"
    r"|SelectColumnsIterable"
)
_BY_PLACE = re.compile(r"(Skip|Take|Step)ExamplesIterable|with_indices")


def can_deal_files(stream: Any) -> bool:
    return all(map(_BY_ROW.fullmatch, _stages(stream._ex_iterable)))


def picks_by_place(stream: Any) -> bool:
    return any(map(_BY_PLACE.fullmatch, _stages(stream._ex_iterable)))


def can_set_epoch(stream: Any) -> bool:
    stages = _stages(stream._ex_iterable)
    others = {name for name in stages if not _BY_ROW.fullmatch(name)}
    cuts = [at for at, name in enumerate(stages) if _BY_PLACE.fullmatch(name)]
    # skip() and take() keep the files in their order, but not the rows of a shuffle before them.
    is_held = others <= {"SkipExamplesIterable", "TakeExamplesIterable"}
    return not cuts or (is_held and "BufferShuffledExamplesIterable" not in stages[cuts[0] :])


def _stages(last: Any) -> list[str]:
    """Their names, from the last to the first."""
    sources = [last.ex_iterable] if hasattr(last, "ex_iterable") else getattr(last, "ex_iterables", ())
    own = "with_indices" if getattr(last, "with_indices", False) else type(last).__name__
    return [own, *(name for source in sources for name in _stages(source))]
