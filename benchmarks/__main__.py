"""Runs the contenders in turn on the same work, and prints medians, spread and ratios."""

import argparse
import json
import os
import platform
import statistics
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from . import data, goodput, import_cost, launchers, scale

SUITES = {
    suite.__name__: suite
    for suite in (
        *(launchers.start, launchers.steady, launchers.fault),
        *(goodput.goodput, goodput.lost_node, goodput.step_calls),
        *(data.checkpoint, data.checkpoint_s3, data.folder, data.compression, data.artifacts, data.logs),
        *(scale.control, scale.calls, import_cost.imports),
    )
}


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"by default all: {', '.join(SUITES)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}. Choose from {', '.join(SUITES)}")
    machine = {"cores": os.cpu_count(), "processor": platform.machine(), "python": platform.python_version()}
    report: dict[str, Any] = {"machine": machine | {name: version(name) for name in ("torch", "metaflow")}}
    print(report["machine"])
    for suite in options.suites or SUITES:
        samples: dict[str, dict[str, list[float | None]]] = defaultdict(lambda: defaultdict(list))
        for measure, contender, value in SUITES[suite](options.repeats):
            samples[measure][contender].append(value)
        for measure, contenders in samples.items():
            report[measure] = summarise(contenders)
            show(measure, report[measure])
        if options.json:
            options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
