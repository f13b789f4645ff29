"""Runs the contenders in turn on the same work, and prints medians, spread and ratios."""

import argparse
import inspect
import json
import os
import platform
import signal
import statistics
import sys
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from . import data, goodput, import_cost, large_checkpoint, launchers, scale
from .contenders import CONTENDERS

SUITES = {
    suite.__name__: suite
    for suite in (
        *(launchers.start, launchers.steady, launchers.fault),
        *(goodput.goodput, goodput.step_calls),
        *(data.checkpoint, data.checkpoint_s3, data.checkpoint_pause, large_checkpoint.checkpoint_scale),
        *(data.folder, data.compression, data.artifacts, data.logs),
        *(scale.control, scale.calls, import_cost.imports),
    )
}
LABELS = {"multinode": "`@multinode`", "@parallel": "`@parallel`", "nvrx": "`nvrx`", "ray": "Ray Train"}


def summarise(contenders: dict[str, list[float | None]]) -> dict[str, dict[str, Any]]:
    """A ratio is the first contender's median over this one's."""
    summary: dict[str, dict[str, Any]] = {}
    for name, samples in contenders.items():
        values = [value for value in samples if value is not None]
        summary[name] = {"samples": samples, "stuck": len(samples) - len(values)}
        if values:
            summary[name] |= {"median": statistics.median(values), "min": min(values), "max": max(values)}
    first = next(iter(summary.values())).get("median")
    for figures in summary.values():
        if first is not None and figures.get("median"):
            figures["ratio"] = first / figures["median"]
    return summary


def show(measure: str, summary: dict[str, dict[str, Any]]) -> None:
    print(measure)
    for name, figures in summary.items():
        line = f"  {name:24}"
        if "median" in figures:
            line += "{median:10.5g}  ({min:.5g} to {max:.5g})".format(**figures)
        if "ratio" in figures:
            line += f"  first/this {figures['ratio']:.3g}"
        if figures["stuck"]:
            line += f"  hung or failed in {figures['stuck']} of {len(figures['samples'])}"
        print(line, flush=True)


def show_table(name: str, columns: dict[str, dict[str, dict[str, Any]]]) -> None:
    """In Markdown, with a row for each contender."""
    rows = dict.fromkeys(row for summary in columns.values() for row in summary)
    print(f"\n| {name.capitalize()} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for row in rows:
        cells = (_cell(summary.get(row)) for summary in columns.values())
        print(f"| {LABELS.get(row, row)} | {' | '.join(cells)} |")
    print(flush=True)


def _cell(figures: dict[str, Any] | None) -> str:
    if figures is None or "median" not in figures:
        return "Failed" if figures else ""
    median, low, high = (_number(figures[name]) for name in ("median", "min", "max"))
    failures = f", failed {figures['stuck']} of {len(figures['samples'])}" if figures["stuck"] else ""
    return median + (f" ({low}-{high})" if low != high else "") + failures


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 2):.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"by default all: {', '.join(SUITES)}")
    parser.add_argument("--repeats", type=int, default=3)
    known = dict.fromkeys([*CONTENDERS, *launchers.STARTERS])
    parser.add_argument("--contenders", nargs="+", choices=known, help="of start and goodput")
    parser.add_argument("--shapes", nargs="+", choices=launchers.SHAPES, help="of start")
    parser.add_argument("--seconds", type=int, help=f"of goodput's window, by default {goodput.WINDOW_S}")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}. Choose from {', '.join(SUITES)}")
    for ending in signal.SIGTERM, signal.SIGHUP:  # A trial ends its processes on the way out.
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    machine = {"cores": os.cpu_count(), "processor": platform.machine(), "python": platform.python_version()}
    report: dict[str, Any] = {"machine": machine | {name: version(name) for name in ("torch", "metaflow")}}
    print(report["machine"])
    for suite in options.suites or SUITES:
        samples: dict[str, dict[str, list[float | None]]] = defaultdict(lambda: defaultdict(list))
        chosen = {name: getattr(options, name) for name in inspect.signature(SUITES[suite]).parameters}
        for measure, contender, value in SUITES[suite](**{k: v for k, v in chosen.items() if v is not None}):
            samples[measure][contender].append(value)
        tables: dict[str, dict[str, Any]] = defaultdict(dict)
        for measure, contenders in samples.items():
            report[measure] = summarise(contenders)
            table, is_column, column = measure.partition(": ")
            if is_column:
                tables[table][column] = report[measure]
            else:
                show(measure, report[measure])
        for table in tables.items():
            show_table(*table)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
