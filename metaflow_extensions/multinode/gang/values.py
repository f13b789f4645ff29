"""Reads options and settings as people give them: in code, after `--with`, or in the environment.

Each reader takes the name to blame and the value. All go through its text, which also serves NumPy's types.
"""

import json
import re
import shlex
from collections.abc import Collection, Mapping, Set
from datetime import timedelta
from typing import cast

from .errors import GangError

NUMBER = r"\+?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d\d?)?"
SECONDS = {
    **dict.fromkeys(("ms", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
# Batch counts in MiB, and people who ask it for "2GB" mean 2048.
MEBIBYTES = {
    "": 1,
    **dict.fromkeys(("m", "mi", "mb", "mib"), 1),
    **dict.fromkeys(("g", "gi", "gb", "gib"), 1024),
}
YES, NO = ("true", "yes", "on", "y", "1"), ("false", "no", "off", "n", "0")


def word(value: object) -> str:
    return str(value).strip().lower()


def refusal(name: str, value: object, expected: str) -> GangError:
    return GangError(f"{name} must be {expected}, not {value!r}.")


def number(name: str, value: object) -> float:
    if not (found := _number(word(value))):
        raise refusal(name, value, "a number above 0")
    return found


def whole_number(name: str, value: object, least: int = 1) -> int:
    found = _number(word(value))
    if not isinstance(found, int) or found < least:
        raise refusal(name, value, f"a whole number of at least {least}")
    return found


def seconds(name: str, value: object) -> float:
    text = word(value.total_seconds() if isinstance(value, timedelta) else value)
    total = _number(text)
    if total is None and len(text) < 50 and re.fullmatch(rf"(?:{NUMBER}\s*[a-z]+\s*)+", text):
        parts = re.findall(rf"({NUMBER})\s*([a-z]+)", text)
        if all(unit in SECONDS for _, unit in parts):
            total = _number(str(sum(float(count) * SECONDS[unit] for count, unit in parts)))
    if not total:
        raise refusal(name, value, "a number of seconds above 0, or a time such as '10m' or '1h30m'")
    return total


def mebibytes(name: str, value: object) -> int:
    found = re.fullmatch(rf"({NUMBER})\s*([a-z]*)", word(value))
    if not (size := found and round(float(found[1]) * MEBIBYTES.get(found[2], 0))):
        raise refusal(name, value, "a number of MiB above 0, or a size such as '4GiB'")
    return size


def flag(name: str, value: object) -> bool:
    if word(value) not in YES + NO:
        raise refusal(name, value, "True or False")
    return word(value) in YES


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if word(value) not in choices:
        raise refusal(name, value, f"one of {', '.join(map(repr, choices))}")
    return word(value)


def name_or_class(name: str, value: object) -> str:
    """The caller checks the name. That of a user's own class keeps its letter case."""
    if isinstance(value, type):
        raise refusal(name, value, f"a name, such as '{value.__module__}:{value.__name__}'")
    return ":".join(map(str.strip, str(value).split(":"))) if ":" in str(value) else word(value)


def hosts(name: str, value: object) -> tuple[str, ...]:
    given = from_json(value)
    is_list = isinstance(given, Collection) and not isinstance(given, str | Set | Mapping)
    found = (
        [str(each).strip() for each in cast(list[object], given)]
        if is_list
        else str(given).replace(",", " ").split()
    )
    if not found or not all(re.fullmatch(r"\w[\w.@:/%+-]*", host) for host in found):
        raise refusal(name, value, "a list of hosts as ssh takes them, such as ['box1', 'me@box2']")
    return tuple(found)


def long_options(name: str, value: object) -> tuple[str, ...]:
    """From a dict or a command line: `option=value`, `option` for a flag, and `option=` for one left out."""
    given, found = from_json(value), []
    expected = "long options, such as {'partition': 'gpu'} or '--partition=gpu --exclusive'"
    if isinstance(given, Mapping):
        for option, each in given.items():
            text = ",".join(map(str, each)) if isinstance(each, list | tuple) else str(each).strip()
            ending = "" if each is True else "=" if each is False or each is None else f"={text}"
            found.append(f"{str(option).strip().removeprefix('--')}{ending}")
    else:
        try:
            words = [*map(str, given)] if isinstance(given, list | tuple) else shlex.split(str(given))
        except ValueError:
            raise refusal(name, value, expected) from None
        for before, each in zip(["", *words], words, strict=False):
            if before.startswith("--") and "=" not in before and not each.startswith("-"):
                found[-1] += f"={each}"
            else:
                found.append(each.removeprefix("--"))
    parts = [each.partition("=") for each in found]
    if not all(re.fullmatch(r"[a-zA-Z][\w-]+", option) and text.isprintable() for option, _, text in parts):
        raise refusal(name, value, expected)
    return tuple(f"{option.lower().replace('_', '-')}{sign}{text}" for option, sign, text in parts)


def from_json(value: object) -> object:
    """A variable can hold a list or a dict only as text."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip()[:1] in "[{" else value
    except ValueError:
        return value


def _number(text: str) -> float | None:
    if not re.fullmatch(NUMBER, text):
        return None
    return int(float(text)) if float(text).is_integer() else float(text)
