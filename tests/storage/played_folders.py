"""The real coordinator's and supervisors' work on one folder, in this process. The test plays the ranks."""

import asyncio
import os
import shutil
from types import SimpleNamespace

from metaflow_extensions.multinode.gang.control import folder_messages as m
from metaflow_extensions.multinode.gang.control.coordinator import Coordinator
from metaflow_extensions.multinode.gang.control.roster import Roster
from metaflow_extensions.multinode.gang.control.snapshots import Snapshots
from metaflow_extensions.multinode.gang.control.wire import parse, serialise
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.node.folders import RoundFolders
from metaflow_extensions.multinode.gang.node.rank_process import RankProcess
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


class Rank(RankProcess):
    def __init__(self):
        super().__init__(None, "host", None)
        self.answers = asyncio.Queue()
        self.send = self.answers.put_nowait


class Gang:
    def __init__(self, root, runs=("1",), nodes=2, shared=True, source=None, settle=NEVER, **tuning):
        self.root, self.said, self.shared, self._source = root, [], shared, source
        stores = {run: Store(root / "store" / run) for run in runs}
        self.stored = StoredFolder("output", stores, Store(root / "failed"))
        self.store, self._history = self.stored.own, history.History(self.stored, nodes, self.said.append)
        self.paths = [root / f"{os.urandom(4).hex()}-node-{node}" for node in range(nodes)]
        self.copies = [Copy(path, self.stored, node, settle) for node, path in enumerate(self.paths)]
        step = StepSpec(
            "F",
            "train",
            "join",
            [],
            [],
            "local",
            "",
            "local",
            Options(),
            Tuning(folder_settle=settle, **tuning),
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
        self.call([node], m.WillWrite("output", name, True))
        with (self.paths[node] / name).open("a") as file:
            file.write(text)

    def move(self, node, old, new=None):
        self.call([node], m.MoveDirectory("output", old, new))
        path = self.paths[node] / old
        path.rename(self.paths[node] / new) if new else shutil.rmtree(path)

    def save(self, fetches=True):
        self.call(range(len(self.paths)), m.PassOnRenames("output"))
        self.call([0], m.SaveFolder("output", fetches))

    def checkpoint(self):
        self.call(range(len(self.paths)), m.Vouch(""))
        self.snapshot()

    def snapshot(self):
        self.call([0], m.TakeSnapshot(""))

    def fail(self, lost=None):
        """The ranks end, and the next round begins."""
        self.end(lost)
        if lost is not None:
            self.copies[lost].close()
            shutil.rmtree(self.paths[lost])
            self.copies[lost] = Copy(self.paths[lost], self.stored, lost, NEVER)
        self._start()

    def end(self, lost=None, has_failed=True):
        async def end():
            self._roster.present.discard(lost)
            await self.snapshots.take_last(has_failed)

        self._run(end())
        self._run(self._end_round())

    def call(self, nodes, request):
        async def call():
            for node in nodes:
                self._ranks[node]._hear(request)
                self._rounds[node].review()
            return [await self._ranks[node].answers.get() for node in nodes]

        for answer in self._run(call()):
            if answer.error:
                raise GangError(answer.error)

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
            def send(line):
                self._loop.call_soon(deliver, line)

            return SimpleNamespace(send=lambda message: send(serialise(message)), send_serialised=send)

        def hear(node, message):
            if not isinstance(message, m.FolderReply):
                snapshots.handle(node, message)
            self._changed.set()

        def count():
            self.stores += 1

        self._ranks, self._roster = (
            [Rank() for _ in nodes],
            (roster := Roster(lambda: len(nodes), "", 0, hear)),
        )
        roster.present.update(nodes)
        for node in nodes:
            folders = SimpleNamespace(copy=lambda _, node=node: self.copies[node])
            up = channel(lambda message, node=node: roster.deliver(node, parse(message)))
            rounds.append(RoundFolders(node, [self._ranks[node]], up, folders, self._spec.step.tuning))
            down = channel(lambda message, node=node: rounds[node].obey(parse(message)))
            roster.members[node] = SimpleNamespace(channel=down)
        self.snapshots = snapshots = Snapshots(
            self._spec, roster, self._open_history, self.said.append, self._until, self._changed.set, count
        )
        self._rounds = rounds
        self.call(nodes, m.OpenFolder("output", self.shared, None))

    def _open_history(self, name, is_shared, source):
        self._history.begin(is_shared, self._source and (lambda: self._source))
        return self._history

    _until = Coordinator._until


def files_in(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}
