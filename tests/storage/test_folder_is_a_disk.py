"""Random work and failures on three nodes, against a plain directory that all of them share."""

import itertools
import random
import shutil

import pytest
from storage.played_folders import Gang, files_in

from metaflow_extensions.multinode.gang.control.folder_messages import WillWrite

NODES, STEPS = 3, 80
DIRECTORIES = ["a", "b", "c", "a/in", "b/in"]


class Play:
    """A node sees other nodes' files only now and then, so it changes only those that it has as they are."""

    def __init__(self, root, seed):
        self.chance, self.gang, self.disk = random.Random(seed), Gang(root, nodes=NODES), root / "disk"
        self.disk.mkdir()
        self.stored, self.texts = {}, (f"{number};" for number in itertools.count())

    def both(self, node, path):
        return self.disk / path, self.gang.paths[node] / path

    def current(self, node):
        paths = sorted(
            path for path, _ in files_in(self.disk).items() & files_in(self.gang.paths[node]).items()
        )
        return self.chance.choice(paths) if paths else None

    def new_path(self, node):
        directory = self.chance.choice([".", *DIRECTORIES])
        for each in self.both(node, directory):
            each.mkdir(parents=True, exist_ok=True)
        return f"{directory}/{next(self.texts)}".removeprefix("./")

    def write(self, node, path=None):
        path, text = path or self.new_path(node), next(self.texts)
        self.gang.call([node], WillWrite("output", path, False))
        for each in self.both(node, path):
            each.write_text(text)

    def overwrite(self, node):
        self.write(node, self.current(node))

    def append(self, node):
        path, text = self.current(node) or self.new_path(node), next(self.texts)
        self.gang.append(node, path, text)
        with (self.disk / path).open("a") as file:
            file.write(text)

    def delete(self, node):
        for each in self.both(node, path) if (path := self.current(node)) else ():
            each.unlink()

    def rename(self, node):
        if old := self.current(node):
            for source, target in zip(
                self.both(node, old), self.both(node, self.new_path(node)), strict=True
            ):
                source.rename(target)

    def move_directory(self, node):
        old, new = self.chance.choice(DIRECTORIES), self.chance.choice([None, "a", "b", "c"])
        if (self.gang.paths[node] / old).exists() and not (new and (self.disk / new).exists()):
            self.gang.move(node, old, new)
            (self.disk / old).rename(self.disk / new) if new else shutil.rmtree(self.disk / old)

    def snapshot(self, node):
        self.gang.checkpoint()
        self.stored = files_in(self.disk)
        assert self.gang.files() == self.stored

    def save(self, node):
        self.gang.save()
        self.check_all_nodes()

    def crash(self, node):
        with (self.gang.paths[node] / self.new_path(node)).open("w") as torn:
            print("half", file=torn, flush=True)
            self.gang.fail()
        self.check_all_nodes()

    def lose(self, node):
        self.gang.fail(lost=node)
        shutil.rmtree(self.disk)
        shutil.copytree(self.gang.paths[node], self.disk)
        assert files_in(self.disk) == self.stored
        self.check_all_nodes()

    def check_all_nodes(self):
        self.stored = files_in(self.disk)
        assert [files_in(path) for path in self.gang.paths] == [self.stored] * NODES


WEIGHTS = {
    Play.write: 8,
    Play.overwrite: 4,
    Play.append: 3,
    Play.delete: 2,
    Play.rename: 2,
    Play.move_directory: 6,
    Play.snapshot: 3,
    Play.save: 1,
    Play.crash: 1,
    Play.lose: 0.5,
}


@pytest.mark.parametrize("seed", range(12))
def test_folder_holds_what_a_shared_disk_would(tmp_path, seed):
    play = Play(tmp_path, seed)
    try:
        for act in play.chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=STEPS):
            print(act.__name__, node := play.chance.randrange(NODES))
            act(play, node)
        play.save(0)
    finally:
        play.gang.close()
