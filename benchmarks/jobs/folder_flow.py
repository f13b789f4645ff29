"""One node moves 20 files of 50 MB to S3 and back, in turn with Metaflow's client and the AWS CLI."""

import os
import shutil
import subprocess
from pathlib import Path

import work
from metaflow import S3, FlowSpec, current, multinode, step

from metaflow_extensions.multinode.api import download_folder

UP, DOWN, DOWNLOAD = "a folder of 1 GB up (s)", "a folder of 1 GB down (s)", "gang.download of 1 GB (s)"


def copy(source: object, target: object) -> None:
    subprocess.run(["aws", "s3", "cp", "--quiet", "--recursive", str(source), str(target)], check=True)


def race(turn: int) -> None:
    gang, files, url = current.multinode, Path("files"), f"s3://bench/{turn}"
    files.mkdir()
    for index in range(20):
        (files / str(index)).write_bytes(os.urandom(50 * 10**6))
    os.sync()
    with work.timed(UP, "multinode"):
        files = files.rename(gang.folder() / str(turn))
        gang.save_folder()
    with work.timed(UP, "Metaflow's S3"), S3(s3root=f"{url}/metaflow") as s3:
        s3.put_files([(file.name, str(file)) for file in files.iterdir()])
    with work.timed(UP, "AWS CLI"):
        copy(files, f"{url}/cli")
    with work.timed(DOWN, "multinode"):
        download_folder(current.pathspec, to="ours")
    with work.timed(DOWNLOAD, "multinode"):
        downloaded = gang.download(f"{url}/cli/")
    with S3(s3root=f"{url}/metaflow") as s3, work.timed([DOWN, DOWNLOAD], "Metaflow's S3"):
        s3.get_all()
    with work.timed([DOWN, DOWNLOAD], "AWS CLI"):
        copy(f"{url}/cli", "cli")
    for folder in files, downloaded, "ours", "cli":
        shutil.rmtree(folder)


class FolderFlow(FlowSpec):
    @step
    def start(self) -> None:
        self.nodes = [0]
        self.next(self.train, foreach="nodes")

    @multinode(framework="none")
    @step
    def train(self) -> None:
        for turn in range(int(os.environ["BENCH_REPEATS"])):
            race(turn)
        self.next(self.join)

    @step
    def join(self, inputs: object) -> None:
        self.next(self.end)

    @step
    def end(self) -> None:
        work.note("end")


if __name__ == "__main__":
    FolderFlow()
