"""The control task of a gang under `run --with batch`. Run as `python -m ...control ORDER_FILE`."""

import json
import sys
from pathlib import Path

from ...gang.errors import GangError
from ...gang.spec import GangSpec
from ...tasks.logs.console import Console, RuntimeConsole
from .. import interrupts
from .launcher import Launcher
from .request import JobTemplate


def run(order_file: str, console: Console) -> int:
    stop = interrupts.StopRequest()
    interrupts.on_signals(stop.request)
    interrupts.on_runtime_exit(stop.request)
    order = json.loads(Path(order_file).read_text())
    launcher = Launcher(
        GangSpec.from_json(order["spec"]), JobTemplate.from_json(order["plan"]), console, stop
    )
    try:
        if order["delay"]:
            console.say(f"Waiting {order['delay']:g} s before the next attempt (minutes_between_retries).")
            stop.pause(order["delay"])
        result = launcher.run()
    except BaseException as error:
        try:
            launcher.terminate(stop.reason or "its launcher failed")
        except GangError as second_error:
            console.say(f"The gang's job may still run, so check with `batch list`: {second_error}.")
        raise error
    if result.failure is None:
        return 0
    return 1 if result.may_retry else interrupts.EXIT_WITHOUT_RETRY


def main(order_file: str) -> int:
    console = RuntimeConsole()
    try:
        return run(order_file, console)
    except interrupts.Stopped as stopped:
        console.say(f"Terminated the gang's Batch job: {stopped}.")
        return interrupts.EXIT_WITHOUT_RETRY
    except GangError as error:
        console.say(f"The gang could not be run on Batch: {error}.")
        return 1
    finally:
        console.flush()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
