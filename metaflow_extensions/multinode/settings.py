"""The METAFLOW_MULTINODE_* settings, read like any other Metaflow configuration."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from . import internals
from .gang import values
from .gang.errors import GangError
from .gang.spec import Tuning


def setting(name: str, default: Any = None, read: Callable[[str, Any], Any] | None = None) -> Any:
    """An empty setting is no setting."""
    value = internals.configured(f"MULTINODE_{name}", None)
    if value is None or not values.word(value):
        return default
    return read(f"METAFLOW_MULTINODE_{name}", value) if read else str(value).strip()


def tuning(on_terminal: bool = False) -> Tuning:
    progress_interval = 3.0 if on_terminal else Tuning.progress_interval
    return Tuning(
        stop_grace=setting("STOP_GRACE", Tuning.stop_grace, values.seconds),
        exit_grace=setting("EXIT_GRACE", Tuning.exit_grace, values.seconds),
        save_grace=setting("SAVE_GRACE", Tuning.save_grace, values.seconds),
        store_timeout=setting("STORE_TIMEOUT", Tuning.store_timeout, values.seconds),
        outage_limit=setting("OUTAGE_LIMIT", Tuning.outage_limit, values.seconds),
        late_limit=setting("LATE_LIMIT", Tuning.late_limit, values.seconds),
        silence_limit=setting("SILENCE_LIMIT", Tuning.silence_limit, values.seconds),
        hang_warning=setting("HANG_WARNING", Tuning.hang_warning, values.seconds),
        start_method=setting("START_METHOD", "fork", partial(values.choice, choices=("fork", "spawn"))),
        backend=setting("BACKEND", None, partial(values.choice, choices=("nccl", "gloo"))),
        keep_checkpoints=setting("KEEP_CHECKPOINTS", Tuning.keep_checkpoints, values.whole_number),
        checkpoint_memory=setting("CHECKPOINT_MEMORY", None, _size_or_zero),
        scratch_directory=setting("SCRATCH_DIRECTORY"),
        trainer_callbacks=setting("TRAINER_CALLBACKS", Tuning.trainer_callbacks, values.flag),
        progress_interval=setting("PROGRESS_INTERVAL", progress_interval, values.seconds),
        folder_settle=setting("FOLDER_SETTLE", Tuning.folder_settle, values.seconds),
        price=price(),
        trackers=setting("TRACKERS", Tuning.trackers, values.flag),
    )


def max_local_ranks() -> int:
    return int(setting("MAX_LOCAL_RANKS", 64, values.whole_number))


def scheduler() -> str:
    return str(setting("SCHEDULER", "", values.name_or_class))


def launcher_cpu() -> float:
    return float(setting("LAUNCHER_CPU", 1.0, values.number))


def launcher_memory() -> int:
    return int(setting("LAUNCHER_MEMORY", 2048, values.mebibytes))


def queues() -> dict[str, list[str]]:
    """Instance type to its Batch queues, in order of preference."""
    return dict(setting("QUEUES", {}, _queues))


def price(instance_type: str | None = None) -> float | None:
    """Dollars a node-hour."""
    prices: dict[str | None, float] = setting("PRICE", {}, _prices)
    return prices.get(instance_type, prices.get(None))


def share() -> dict[str, Any]:
    """What SubmitJob needs on a fair-share queue, or nothing if no share is set."""
    name, priority = setting("SHARE", None, _share), setting("PRIORITY", 0, _priority)
    # Batch refuses a share that comes without a priority.
    return {"shareIdentifier": name, "schedulingPriorityOverride": priority} if name else {}


def joins_old_code() -> bool:
    return bool(setting("JOIN_OLD_CODE", False, values.flag))


def is_rehearsal() -> bool:
    return bool(setting("REHEARSAL", False, values.flag))


def _size_or_zero(name: str, value: Any) -> int:
    return 0 if re.fullmatch(r"0+(\.0*)?\s*[a-z]*", values.word(value)) else values.mebibytes(name, value)


def _queues(name: str, value: Any) -> dict[str, list[str]]:
    queues = {}
    try:
        for instance_type, given in (json.loads(value) if isinstance(value, str) else value).items():
            names = [queue.strip() for queue in (given if isinstance(given, list) else [given])]
            if not (names and all(names)):
                raise ValueError
            queues[values.word(instance_type)] = list(dict.fromkeys(names))
    except (ValueError, AttributeError):
        example = '{"p4d.24xlarge": "my-queue", "p5.48xlarge": ["in-zone-a", "in-zone-b"]}'
        raise values.refusal(name, value, f"JSON such as {example}") from None
    return queues


def _prices(name: str, value: Any) -> dict[str | None, float]:
    def dollars(given: Any) -> float:
        return values.number(name, re.sub(r"^\$|\s*(usd|\$)?\s*(/\s*h(r|our)?)?$", "", values.word(given)))

    try:
        if isinstance(given := values.from_json(value), dict):
            return {values.word(instance_type): dollars(each) for instance_type, each in given.items()}
        return {None: dollars(given)}
    except (ValueError, GangError):
        expected = 'dollars a node-hour, such as 21.96, or JSON such as {"p4d.24xlarge": 21.96}'
        raise values.refusal(name, value, expected) from None


def _share(name: str, value: Any) -> str:
    if not re.fullmatch(r"[\w-]{1,255}\*?", share := str(value).strip(), re.ASCII):
        raise values.refusal(name, value, "a share identifier of up to 255 letters and digits")
    return share


def _priority(name: str, value: Any) -> int:
    if (priority := values.whole_number(name, value, least=0)) > 9999:
        raise values.refusal(name, value, "at most 9999")
    return priority
