"""The parts of the gang's card. Users' text goes into tables, code blocks and charts, never into Markdown."""

from collections.abc import Callable
from typing import Any

from metaflow.cards import Markdown, PythonCode, Table, VegaChart

from ...gang.machine import memory
from ...gang.metrics import ledger
from ...gang.plain import Json

BLUE, RED = "#2a6fbb", "#d1382f"
PHASE_COLOURS = {"queued": "#b8bcc4", "starting": "#e9b44c", "training": BLUE, "restarting": RED}
NOTHING = "-"
# In pixels. A chart that takes its container's width is drawn with none until the window is resized.
WIDTH = 640


def components(journal: Json) -> dict[str, Json]:
    """Each part, rendered, by its id. A node that lost the main node has only `state` and `cause`."""
    parts: dict[str, Any] = {"summary": _summary(journal)}
    if cause := journal.get("cause"):
        parts |= {"cause_title": Markdown("### Root cause"), "cause": PythonCode(code_string=cause)}
    if replacements := journal.get("replacements"):
        parts["replacements"] = PythonCode(code_string="\n".join(replacements))
    if "phases" in journal:
        rows, left_out = journal["rows"], journal["ranks"] - len(journal["rows"])
        parts |= {
            "uses_title": Markdown("### Where the node-hours went"),
            "uses": _uses(_spent(journal)),
            "timeline_title": Markdown("### Timeline"),
            "timeline": VegaChart(_timeline(journal)),
            "curves_title": Markdown("### Metrics of rank 0"),
            "curves": VegaChart(_curves(journal["curves"])),
            "steps_title": Markdown("### Step time"),
            "steps": VegaChart(_step_times(rows)),
            "ranks_title": Markdown("### Ranks" + (f" ({left_out} more are left out)" if left_out else "")),
            "ranks": _ranks(rows),
        }
    return {name: part.render() | {"id": name} for name, part in parts.items()}


def _summary(journal: Json) -> Any:
    facts = {"State": journal.get("state", "unknown")}
    if "phases" in journal:
        spent = _spent(journal)
        cost, goodput = spent["estimated_cost_usd"], spent["goodput"]
        facts = {
            "State": journal.get("state") or journal["phases"][-1][0],
            "Nodes": journal["nodes"],
            **({"Spare nodes": journal["spare_nodes"]} if journal.get("spare_nodes") else {}),
            "Ranks": journal["ranks"],
            "Restarts": journal["restarts"],
            "Node-hours": f"{journal['node_hours']:.3f}",
            "GPU-hours": f"{journal['gpu_hours']:.3f}",
            "Goodput": NOTHING if goodput is None else f"{goodput:.1%}",
            **({} if cost is None else {"Estimated cost": ledger.dollars(cost)}),
        }
    return Table([[str(value) for value in facts.values()]], headers=list(facts))


def _spent(journal: Json) -> Json:
    return ledger.account([journal], has_survived=journal.get("state") != "failed")


def _uses(spent: Json) -> Any:
    hours = (spent["node_hours_by_use"] or {}).items()
    rows = [
        [ledger.USES[use], f"{part:.3f}", f"{part / spent['node_hours']:.1%}"] for use, part in hours if part
    ]
    return Table(rows or [[NOTHING] * 3], headers=["Use", "Node-hours", "Share"])


def _timeline(journal: Json) -> Json:
    names, starts = zip(*journal["phases"], strict=True)
    spans = zip(names, starts, (*starts[1:], journal["now"]), strict=True)
    unit, seconds = ("minutes", 60) if journal["now"] - starts[0] > 600 else ("seconds", 1)
    values = [
        {"phase": name, "from": (start - starts[0]) / seconds, "to": (end - starts[0]) / seconds}
        for name, start, end in spans
    ]
    colours = {"domain": list(PHASE_COLOURS), "range": list(PHASE_COLOURS.values())}
    encoding = {
        "x": {"field": "from", "type": "quantitative", "title": unit, "scale": {"nice": False}},
        "x2": {"field": "to"},
        "color": {"field": "phase", "title": None, "scale": colours, "legend": {"orient": "top"}},
    }
    return {"data": {"values": values}, "mark": "bar", "width": WIDTH, "height": 24, "encoding": encoding}


def _curves(rounds: list[tuple[int, Json]]) -> Json:
    values = [
        {"metric": name, "step": step, "value": value, "restart": restart}
        for restart, curves in rounds
        for name, points in curves.items()
        for step, value in points
    ]
    legend = {"title": "restarts"} if len(rounds) > 1 else None
    encoding = {
        "x": {"field": "step", "type": "quantitative"},
        "y": {"field": "value", "type": "quantitative", "title": None, "scale": {"zero": False}},
        "color": {"field": "restart", "type": "nominal", "legend": legend},
        "facet": {"field": "metric", "columns": 2, "title": None, "header": {"labelFontSize": 13}},
    }
    return {
        "data": {"values": values},
        "mark": {"type": "line", "point": {"size": 8}},
        "width": WIDTH // 2 - 20,
        "height": 130,
        "encoding": encoding,
        "resolve": {"scale": {"y": "independent"}},
    }


def _step_times(rows: list[Json]) -> Json:
    values = []
    for row in (row for row in rows if row.get("step_seconds")):
        milliseconds, waiting = row["step_seconds"] * 1000, row["waiting"] or 0
        work = "straggler's work" if row["straggler"] else "work"
        values += [
            {"rank": row["rank"], "part": work, "order": 0, "ms": milliseconds * (1 - waiting)},
            {"rank": row["rank"], "part": "in a collective", "order": 1, "ms": milliseconds * waiting},
        ]
    colours = {"domain": ["work", "straggler's work", "in a collective"], "range": [BLUE, RED, "#d5d8de"]}
    encoding = {
        "x": {"field": "rank", "type": "ordinal", "axis": {"labelAngle": 0}},
        "y": {"field": "ms", "type": "quantitative"},
        "color": {"field": "part", "title": None, "scale": colours, "legend": {"orient": "top"}},
        "order": {"field": "order"},
    }
    return {"data": {"values": values}, "mark": "bar", "width": WIDTH, "height": 120, "encoding": encoding}


def _ranks(rows: list[Json]) -> Any:
    columns: dict[str, tuple[str, Callable[[Any], str]]] = {
        "Rank": ("rank", str),
        "Node": ("node", str),
        "Host": ("host", str),
        "Step": ("step", str),
        "Step time": ("step_seconds", lambda seconds: f"{seconds * 1000:,.1f} ms"),
        "Pace": ("straggler", lambda is_slow: "straggler" if is_slow else NOTHING),
        "CPU": ("cpu", "{:.0%}".format),
        "Memory": ("memory", memory.readable),
        "GPU": ("gpu_percent", "{}%".format),
        "GPU memory": ("gpu_memory", memory.readable),
        "Latest": ("values", lambda values: ", ".join(map(" ".join, values.items())) or NOTHING),
    }
    cells = [
        [NOTHING if row.get(key) is None else show(row[key]) for key, show in columns.values()]
        for row in rows
    ]
    return Table(cells, headers=list(columns))
