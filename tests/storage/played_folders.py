"""The real coordinator's and supervisors' work on one folder, in this process. The test plays the ranks."""

import asyncio
import contextlib
import json
import os
import shutil
from types import SimpleNamespace

from metaflow_extensions.multinode.gang.control.snapshots import Snapshots
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.node.folders import RoundFolders
from metaflow_extensions.multinode.gang.options import Options
from metaflow_extensions.multinode.gang.spec import GangSpec, StepSpec, Tuning
from metaflow_extensions.multinode.storage.folders import history
from metaflow_extensions.multinode.storage.folders.copy import Copy
from metaflow_extensions.multinode.storage.folders.layout import StoredFolder
from metaflow_extensions.multinode.storage.store import DirectoryStore

NEVER = 24 * 3600


class Store(DirectoryStore):
    def __init__(self, root):
        super().__init__(root)
        self.uploaded, self.fetched, self.before_put = 0, 0, lambda key: None

    def put(self, key, source):
        self.before_put(key)
        self.uploaded += len(source.getvalue()) if key.startswith("pieces/") else 0
        path = self.path_of(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source.getvalue())  # The real one's fsync would be most of a test's time.

    def get(self, key, target, *rest):
        super().get(key, target, *rest)
        self.fetched += target.tell() if key.startswith("pieces/") else 0


class Rank:
    status, has_failed = None, False

    def __init__(self, number):
        self.topology, self.answers = SimpleNamespace(rank=number), asyncio.Queue()
        self.said = {"loaded": {"only_serves": False}, "bookends": {"pid": 0, "paths": []}}

    def send(self, _, **fields):
        self.answers.put_nowait(fields)


class Gang:
    def __init__(self, root, runs=("1",), nodes=2, shared=True, source=None, settle=NEVER):
        self.root, self.said, self.shared, self._source = root, [], shared, source
        stores = {run: Store(root / "store" / run) for run in runs}
        self.stored = StoredFolder("output", stores, Store(root / "failed"))
        self.store, self._history = self.stored.own, history.History(self.stored, nodes, self.said.append)
        self.paths = [root / f"{os.urandom(4).hex()}-node-{node}" for node in range(nodes)]
        self.copies = [Copy(path, self.stored, node, settle) for node, path in enumerate(self.paths)]
        step = StepSpec(
            "F", "train", "join", [], [], "local", "", "local", Options(), Tuning(folder_settle=settle)
        )
        self._spec, self._loop = GangSpec(step, runs[0], "2", "1/start/1", nodes), asyncio.new_event_loop()
        self._changed, self._rounds, self.stores = asyncio.Event(), [], 0
        try:
            self._start()
        except GangError:
            self.close()
            raise

    def write(self, node, files):
        for name, text in files.items():
            (self.paths[node] / name).parent.mkdir(parents=True, exist_ok=True)
            (self.paths[node] / name).write_text(text)

    def append(self, node, name, text):
        self.call([node], "opening", path=name, appends=True)
        with (self.paths[node] / name).open("a") as file:
            file.write(text)

    def move(self, node, old, new=None):
        self.call([node], "move", paths=[old, new])
        path = self.paths[node] / old
        path.rename(self.paths[node] / new) if new else shutil.rmtree(path)

    def save(self, fetches=True):
        self.call(range(len(self.paths)), "save", fetches=fetches)

    def checkpoint(self):
        self.call(range(len(self.paths)), "vouch")
        self.snapshot()

    def snapshot(self):
        self.call([0], "snapshot")

    def fail(self, lost=None):
        """The ranks end, and the next round begins."""
        self.end(lost)
        if lost is not None:
            self.copies[lost].close()
            shutil.rmtree(self.paths[lost])
            self.copies[lost] = Copy(self.paths[lost], self.stored, lost, NEVER)
        self._start()

    def end(self, lost=None):
        async def end():
            self._roster.present.discard(lost)
            await self.snapshots.take_last(has_failed=True)

        self._run(end())
        self._run(self._end_round())

    def call(self, nodes, verb, **fields):
        async def call():
            for node in nodes:
                self._ranks[node].said["folder"] = {"verb": verb, "name": "output", "ticket": 0, **fields}
                self._rounds[node].review()
            return [await self._ranks[node].answers.get() for node in nodes]

        for answer in self._run(call()):
            if "error" in answer:
                raise GangError(answer["error"])

    def until(self, condition, meanwhile=lambda: None):
        async def wait():
            while not condition():
                meanwhile()
                await asyncio.sleep(0.005)

        self._run(wait())

    def download(self):
        (to := self.root / os.urandom(4).hex()).mkdir()
        history.download(self.stored, to)
        return to

    def files(self):
        return files_in(self.download())

    def close(self):
        self._run(self._end_round())
        self._loop.run_until_complete(self._loop.shutdown_default_executor())
        self._loop.close()
        for copy in self.copies:
            copy.close()

    def _run(self, work):
        return self._loop.run_until_complete(asyncio.wait_for(work, 120))

    async def _end_round(self):
        rounds, self._rounds = self._rounds, []
        self._roster.present.clear()
        self.snapshots.cancel()
        for each in rounds:
            each.close()
        await asyncio.gather(*asyncio.all_tasks() & self._own_tasks(rounds), return_exceptions=True)

    def _own_tasks(self, rounds):
        return {task for each in (self.snapshots, *rounds) for task in each._tasks}

    def _start(self):
        nodes, rounds = range(len(self.paths)), []

        def channel(deliver):
            def send(type_, **fields):
                self._loop.call_soon(deliver, json.loads(json.dumps({"type": type_, **fields})))

            return SimpleNamespace(send=send)

        def hear(node, message):
            snapshots.handle(node, message)
            self._changed.set()

        def broadcast(type_, **fields):
            for node in roster.present:
                roster.members[node].channel.send(type_, **fields)

        def count():
            self.stores += 1

        self._ranks = [Rank(node) for node in nodes]
        for node in nodes:
            folders = SimpleNamespace(copy=lambda _, node=node: self.copies[node])
            up = channel(lambda message, node=node: hear(node, message))
            rounds.append(RoundFolders(node, [self._ranks[node]], up, folders, self._spec.step.tuning))
        members = [SimpleNamespace(channel=channel(each.obey)) for each in rounds]
        self._roster = roster = SimpleNamespace(present=set(nodes), members=members, broadcast=broadcast)
        self.snapshots = snapshots = Snapshots(
            self._spec, roster, self._open_history, self.said.append, self._until, self._changed.set, count
        )
        self._rounds = rounds
        self.call(nodes, "open", is_shared=self.shared, source=None)

    def _open_history(self, name, is_shared, source):
        self._history.begin(is_shared, self._source and (lambda: self._source))
        return self._history

    async def _until(self, condition, timeout):
        async def wait():
            while not condition():
                self._changed.clear()
                await self._changed.wait()

        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(wait(), timeout)
        return bool(condition())


def files_in(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}
