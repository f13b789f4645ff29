"""An in-memory Metaflow metadata service, with the REST API of the real one's version 2.5."""

import itertools
import json
import re
import threading
import time
from dataclasses import dataclass, field

from werkzeug import Request, Response
from werkzeug.exceptions import (
    BadRequest,
    Conflict,
    HTTPException,
    InternalServerError,
    NotFound,
    UnprocessableEntity,
)

from .records import Json
from .wire import json_response

_VERSION = "2.5.0"
_HEARTBEAT_SECONDS = 10
# Each level's collection in a URL, and the field that holds an id at that level.
_LEVELS = {"flows": "flow_id", "runs": "run_number", "steps": "step_name", "tasks": "task_id"}


@dataclass
class _Entry:
    """A flow, run, step or task. Only tasks have metadata and artifacts."""

    record: Json
    children: dict[str, "_Entry"] = field(default_factory=dict)
    metadata: list[Json] = field(default_factory=list)
    artifacts: dict[tuple[int, str], Json] = field(default_factory=dict)


class MetadataService:
    def __init__(self) -> None:
        self._root = _Entry({})
        self._numbers = {
            "run": itertools.count(1),
            "task": itertools.count(1),
            "metadata": itertools.count(1),
        }
        self._lock = threading.Lock()

    def handle(self, request: Request, path: str) -> Response:
        words = path.strip("/").split("/")
        if words == ["ping"]:
            return Response("pong", headers={"METADATA_SERVICE_VERSION": _VERSION})
        try:
            with self._lock:
                return json_response(self._answer(request, words))
        except HTTPException as error:
            return json_response({"message": error.description}, error.code or 500)

    def _answer(self, request: Request, words: list[str]) -> object:
        ids = []
        for collection in _LEVELS:
            if len(words) < 2 or words[0] != collection:
                break
            ids.append(words[1])
            words = words[2:]
        if request.method == "GET":
            return self._read(ids, words, request.args)
        body = json.loads(request.get_data() or "{}")
        match len(ids), words:
            case (1, []) | (3, ["step"]):
                return self._create(ids, body)
            case (1, ["run"]):
                return self._create([*ids, self._new_id("run", body.get("run_number"))], body)
            case (3, ["task"]):
                return self._create([*ids, self._new_id("task", body.get("task_id"))], body)
            case (2 | 4, ["heartbeat"]):
                self._find(ids).record["last_heartbeat_ts"] = int(time.time())
                # The real service encodes this reply twice, and the client decodes it twice.
                return json.dumps({"wait_time_in_seconds": _HEARTBEAT_SECONDS})
            case (2, ["tag", "mutate"]):
                return _mutate_tags(self._find(ids).record, body)
            case (4, ["metadata"]):
                try:
                    task = self._find(ids)
                except NotFound as error:
                    raise BadRequest(error.description) from None
                # The real service reports success for the values that PostgreSQL refuses, too.
                body = [datum for datum in body if not re.search("[\0\ud800-\udfff]", str(datum["value"]))]
                for datum in body:
                    fields = {"id": next(self._numbers["metadata"]), "value": str(datum["value"])}
                    task.metadata.append(_record(ids, datum) | fields)
                return {"metadata_created": len(body)}
            case (4, ["artifact"]):
                for artifact in body:
                    key = (int(artifact["attempt_id"]), artifact["name"])
                    self._find(ids).artifacts.setdefault(key, _record(ids, artifact))
                return {"artifacts_created": len(body)}
        raise NotFound()

    def _read(self, ids: list[str], words: list[str], query: dict[str, str]) -> object:
        entry = self._find(ids)
        latest = max((attempt for attempt, _ in entry.artifacts), default=0)
        match len(ids), words:
            case (_, []):
                return self._shown(entry.record)
            case (0, ["flows"]) | (1, ["runs"]) | (2, ["steps"]) | (3, ["tasks"]):
                return [self._shown(child.record) for child in entry.children.values()]
            case (3, ["filtered_tasks"]):
                return [
                    "/".join([*ids, name]) for name, task in entry.children.items() if _passes(task, query)
                ]
            case (4, ["metadata"]):
                return entry.metadata
            case (4, ["artifacts"]):
                return self._read(ids, ["attempt", str(latest), "artifacts"], query)
            case (4, ["attempt", attempt, "artifacts"]):
                return [self._shown(each) for key, each in entry.artifacts.items() if key[0] == int(attempt)]
            case (4, ["artifacts", name]):
                return self._read(ids, ["artifacts", name, "attempt", str(latest)], query)
            case (4, ["artifacts", name, "attempt", attempt]) if (int(attempt), name) in entry.artifacts:
                return self._shown(entry.artifacts[int(attempt), name])
        raise NotFound()

    def _find(self, ids: list[str]) -> _Entry:
        entry = self._root
        for name in ids:
            if name not in entry.children:
                raise NotFound(f"{'/'.join(ids)} is not registered.")
            entry = entry.children[name]
        return entry

    def _new_id(self, kind: str, name: object) -> str:
        if name is None:
            return str(next(self._numbers[kind]))
        if str(name).isdigit():
            raise InternalServerError(f"A {kind} cannot be given a numeric id.")
        return str(name)

    def _create(self, ids: list[str], body: Json) -> Json:
        siblings = self._find(ids[:-1]).children
        if ids[-1] in siblings:
            raise Conflict(f"{'/'.join(ids)} already exists.")
        siblings[ids[-1]] = _Entry(_record(ids, body))
        return self._shown(siblings[ids[-1]].record)

    def _shown(self, record: Json) -> Json:
        """Everything in a run reads with the run's tags."""
        if "run_number" not in record:
            return record
        run = self._find([record["flow_id"], str(record["run_number"])]).record
        return record | {"tags": run["tags"], "system_tags": run["system_tags"]}


def _record(ids: list[str], body: Json) -> Json:
    place = {
        key: int(name) if name.isdigit() else name for key, name in zip(_LEVELS.values(), ids, strict=False)
    }
    defaults: Json = {"user_name": None, "tags": None, "system_tags": None}
    return defaults | body | place | {"ts_epoch": int(time.time() * 1000)}


def _mutate_tags(run: Json, body: Json) -> Json:
    system, removed = set(run["system_tags"]), set(body["tags_to_remove"])
    if system & removed:
        raise UnprocessableEntity(f"Cannot remove the system tags {sorted(system & removed)}.")
    run["tags"] = sorted(set(run["tags"]) - removed | set(body["tags_to_add"]) - system)
    return {"tags": run["tags"]}


def _passes(task: _Entry, query: dict[str, str]) -> bool:
    name, pattern = query.get("metadata_field_name"), query.get("pattern", "")
    return not query or any(
        name in (None, each["field_name"]) and re.match(pattern, each["value"]) for each in task.metadata
    )
