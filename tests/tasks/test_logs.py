import io
import itertools
import random
import re
import time

import psutil
import pytest
from gang_flow import gang_flow
from tqdm import tqdm

from metaflow_extensions.multinode.gang.node.lines import LineAssembler
from metaflow_multinode_sandbox import account

BODY = r"""
    for i in range(200):
        os.write(1, f"half of {gang.rank}-{i}, ".encode())
        os.write(1, b"and the rest\n")
    for i in range(5000):
        print(f"\rbar {i + 1}/5000", end="", file=sys.stderr)
    print(file=sys.stderr)
    os.write(1, b"not text: \xff\xfe\n")
    print("no newline from", gang.rank, end="")
"""


@pytest.fixture(scope="module")
def run(shared_local):
    return shared_local.run(gang_flow(shared_local, BODY, procs_per_node=2), "run")


@pytest.mark.core
def test_lines_arrive_whole_in_order_and_tagged(run):
    for rank in range(4):
        found = re.findall(rf"\[rank {rank}\] half of {rank}-(\d+), and the rest$", run.output, re.MULTILINE)
        assert found == [str(i) for i in range(200)]
        assert f"[rank {rank}] no newline from {rank}\n" in run.output
    assert run.output.count("not text:") == 4


def test_progress_bar_does_not_flood_the_log(run):
    assert run.output.count("bar 5000/5000") == 4
    assert run.output.count("bar ") < 100


@pytest.mark.core
def test_lines_are_stored_under_their_own_node(run, shared_local):
    tasks = shared_local.ask("""
        tasks = sorted(Flow("GangFlow").latest_run["train"], key=lambda task: task.index)
        answer = [[task.pathspec, task.stdout, task.stderr] for task in tasks]
    """)
    for node, (_, stdout, stderr) in enumerate(tasks):
        assert set(re.findall(r"\[rank (\d)\]", stdout + stderr)) == {str(2 * node), str(2 * node + 1)}
        assert (stdout.count("and the rest"), stderr.count("bar 5000/5000")) == (400, 2)
    shown = shared_local.run("flow.py", "logs", tasks[1][0].partition("/")[2]).output
    assert "[rank 3] half of 3-199, and the rest" in shown


def test_quiet_rank_is_heard_live_beside_one_that_never_stops_talking(local):
    body = """
        while gang.rank == 0 and not os.path.exists("heard"):
            print("chatter " * 20)
            open("chatting", "w").close()
        wait_for_file("chatting")
        print("a quiet word")
        wait_for_file("heard")
    """
    run = local.start(gang_flow(local, body, nodes=1, procs_per_node=2), "run")
    run.wait_for(r"\[rank 1\] a quiet word")
    (local.folder / "heard").touch()
    run.finish()


def test_lines_do_not_depend_on_how_the_bytes_were_cut():
    chance = random.Random(0)
    for _ in range(300):
        lines = [bytes(chance.choices(b"ab \xff", k=chance.randrange(8))) for _ in range(10)]
        data = b"".join(line + chance.choice([b"\n", b"\r\n"]) for line in lines)
        cuts = [0, *sorted(chance.sample(range(len(data)), 5)), len(data)]
        assembler = LineAssembler()
        pieces = (data[start:end] for start, end in itertools.pairwise(cuts))
        assert [line for piece in pieces for line in assembler.feed(piece, now=0)] == lines


@pytest.mark.slow
def test_full_disk_loses_no_line_and_hangs_nothing_and_a_huge_line_loses_no_character(local):
    body = """
        report(os.getppid(), "WARM")
        wait_for_file("full")
        print("a long line\\n" * 2000, "the last line")
        wait_for_file("freed")
        print("€" * 800_000)
    """
    run = local.start(gang_flow(local, body, nodes=1), "run")
    launcher = psutil.Process(int(run.wait_for(r"WARM (\d+)")[0])).parent()
    unlimited = launcher.rlimit(psutil.RLIMIT_FSIZE)
    launcher.rlimit(psutil.RLIMIT_FSIZE, (10_000, unlimited[1]))
    (local.folder / "full").touch()
    run.wait_for("the last line")
    launcher.rlimit(psutil.RLIMIT_FSIZE, unlimited)
    (local.folder / "freed").touch()
    run.finish()
    stored = local.ask('answer = Flow("GangFlow").latest_run["train"].task.stdout')
    assert stored.count("a long line") == 2000 and "the last line" in stored
    pieces = [line for line in stored.splitlines() if "€" in line]
    assert stored.count("€") == 800_000 and all(line.startswith("[rank 0] €") for line in pieces)


def assembled(data, size, **limit):
    assembler = LineAssembler(**limit)
    pieces = (data[start : start + size] for start in range(0, len(data), size))
    return [line for piece in pieces for line in assembler.feed(piece, now=0)] + assembler.flush()


@pytest.mark.parametrize("size", [1, 7, 100_000])
def test_no_message_is_lost_under_nested_progress_bars(size):
    screen = io.StringIO()
    for epoch in tqdm(range(2), file=screen):
        for batch in tqdm(range(200), mininterval=0, file=screen, leave=bool(epoch)):
            if batch % 20 == 0:
                print(f"printed {epoch}/{batch}.", file=screen)
            if batch % 20 == 10:
                tqdm.write(f"written {epoch}/{batch}.", file=screen)
    lines = assembled(screen.getvalue().encode() + b"before\rafter\n", size)
    messages = re.compile(rb"(?:printed|written) \d/\d+\.")
    assert messages.findall(b"\n".join(lines)) == messages.findall(screen.getvalue().encode())
    assert lines[-2:] == [b"before", b"after"] and len(lines) < 150


@pytest.mark.parametrize("size", [1, 2, 3, 5, 64])
def test_endless_line_is_cut_between_characters(size):
    text = "aé€😀" * 50
    lines = assembled(f"{text}\n".encode(), size, max_line_bytes=16)
    assert "".join(line.decode() for line in lines) == text and len(lines) > 5 and all(lines)


@pytest.mark.slow
def test_a_long_log_is_extended_in_s3_and_not_sent_again(cloud, aws):
    body = """
        for i in range(110):
            print(i, "x" * 100_000)
        wait_for_file("stored")
        print("the last line")
    """
    run = cloud.start(gang_flow(cloud, body, nodes=1), "--datastore", "s3", "run")
    s3 = aws.client("s3")

    def logs():
        prefix = f"metaflow/GangFlow/{run.run_id}/"
        listed = s3.list_objects_v2(Bucket=account.BUCKET, Prefix=prefix)["Contents"]
        return [each for each in listed if each["Key"].endswith("task_stdout.log") and each["Size"] > 11e6]

    run.wait_for("109 x")
    while not logs():
        assert run.process.poll() is None
        time.sleep(0.5)
    (cloud.folder / "stored").touch()
    run.finish()
    [log] = logs()
    assert log["ETag"].endswith('-2"')  # a copied part and a new one, where all of it would be three
    text = s3.get_object(Bucket=account.BUCKET, Key=log["Key"])["Body"].read().decode()
    assert re.findall(r"\] (\d+) x{100000}\n", text) == list(map(str, range(110)))
    assert text.count("the last line\n") == 1
