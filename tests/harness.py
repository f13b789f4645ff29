"""Runs real flows in real processes, and sees that none of those processes is left."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
FLOWS = ROOT / "tests" / "flows"
EXAMPLES = ROOT / "examples"
QUICK = ROOT / "tests" / "quick"
# Only a hang takes this long, so no test depends on how fast the machine is.
PATIENCE = 600
MARKER = "MULTINODE_TEST_MARKER"
# For a flow's `env`: the GPUs that this process may use, which flows otherwise do not see.
WITH_GPUS = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
CONSOLE_PREFIX = re.compile(r"^\d{4}-\d\d-\d\d \S+ (\[\S+ \(pid \d+\)\] )?|\x1b\[K", re.MULTILINE)


def local_environment(home):
    """No profile and no credentials, so that a local run can reach nothing."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "METAFLOW_", "OMP_"))}
    return kept | {
        "METAFLOW_HOME": str(home),
        "METAFLOW_USER": "tester",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "CUDA_VISIBLE_DEVICES": "",
    }


def _title(process):
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline()).strip()


class Command:
    """A process whose merged output can be waited on."""

    def __init__(self, arguments, folder, env):
        self.process = subprocess.Popen(
            arguments,
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._lines, self._is_over, self._changed = [], False, threading.Condition()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        for line in self.process.stdout:
            with self._changed:
                self._lines.append(line)
                self._changed.notify_all()
        with self._changed:
            self._is_over = True
            self._changed.notify_all()

    @property
    def raw(self):
        return "".join(self._lines)

    @property
    def output(self):
        """Without Metaflow's time and task prefixes."""
        return CONSOLE_PREFIX.sub("", self.raw)

    @property
    def run_id(self):
        return re.search(r"run-id (\S+?)\)", self.raw)[1]

    def wait_for(self, pattern, count=1):
        """The matches of `pattern`, once there are `count` of them."""
        with self._changed:
            self._changed.wait_for(
                lambda: len(re.findall(pattern, self.raw)) >= count or self._is_over, PATIENCE
            )
        found = re.findall(pattern, self.raw)
        assert len(found) >= count, f"{pattern!r} did not appear {count} times in:\n{self.output}"
        return found

    def interrupt(self):
        """Ctrl-C, which a terminal sends to the whole foreground group."""
        os.killpg(self.process.pid, signal.SIGINT)

    def finish(self, ok=True):
        """`ok` says whether the command must succeed or must fail; None allows both."""
        with self._changed:
            assert self._changed.wait_for(lambda: self._is_over, PATIENCE), f"It hangs:\n{self.output}"
        status = self.process.wait(PATIENCE)
        assert ok is None or (status == 0) == ok, f"It exited with {status}:\n{self.output[-12000:]}"
        return self

    def reports(self, label="RESULT"):
        """The values that the flow printed as `print(label, json.dumps(value))`."""
        return [json.loads(text) for text in re.findall(rf"\b{label} (.*)", self.output)]

    @property
    def result(self):
        (value,) = self.reports()
        return value

    @property
    def root_cause(self):
        """The console from the one line that names the root cause."""
        assert self.output.count("Root cause:") == 1, self.output
        return self.output[self.output.index("Root cause:") :]


class Workspace:
    """A folder in which flows run as a user would run them."""

    def __init__(self, folder, env, enter=()):
        """`enter` goes before each command."""
        self.folder, self._enter = folder, enter
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".metaflow").mkdir(exist_ok=True)
        self.env = env | {MARKER: uuid.uuid4().hex}

    def add(self, flow):
        """Copy a file here. A bare name is one of tests/flows."""
        source = Path(flow) if Path(flow).is_absolute() else FLOWS / flow
        if not (self.folder / source.name).exists():
            shutil.copy(source, self.folder)
        return source.name

    def write(self, name, source):
        (self.folder / name).write_text(textwrap.dedent(source))
        return name

    def spawn(self, *arguments, env=None):
        merged = {k: v for k, v in (self.env | (env or {})).items() if v is not None}
        return Command([*self._enter, sys.executable, *map(str, arguments)], self.folder, merged)

    def start(self, flow, *arguments, env=None):
        return self.spawn(self.add(flow), *arguments, env=env)

    def run(self, flow, *arguments, env=None, ok=True):
        return self.start(flow, *arguments, env=env).finish(ok)

    def ask(self, code, env=None):
        """Run code with Metaflow's client at hand, and return what it leaves in `answer`."""
        script = f"import json\nfrom metaflow import *\nnamespace(None)\n{textwrap.dedent(code)}\n"
        return self.spawn("-c", script + "print('RESULT', json.dumps(answer))", env=env).finish().result

    def processes(self):
        """Every live process that a command of this workspace started."""
        listed = psutil.process_iter(["environ", "status"])
        return [
            process
            for process in listed
            if (process.info["environ"] or {}).get(MARKER) == self.env[MARKER]
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]

    def titled(self, role):
        """The one process that `ps` shows as `multinode ROLE`."""
        (found,) = (each for each in self.processes() if _title(each) == f"multinode {role}")
        return found

    def supervisor(self, node):
        """The process that is the node's task in the newest run."""
        pids = self.ask("""
            (flow,) = Metaflow()
            fields = [task.metadata_dict for task in flow.latest_run["train"]]
            answer = {found["parallel-node-index"]: found["multinode-pid"] for found in fields}
        """)
        return psutil.Process(int(pids[str(node)]))

    def survivors(self, patience=30):
        """The processes that do not end by themselves. They are killed."""
        # Not by waiting for each: one whose new parent does not collect it stays for ever, as a zombie.
        deadline = time.monotonic() + patience
        while (alive := self.processes()) and time.monotonic() < deadline:
            psutil.wait_procs(alive, timeout=0.5)
        names = [" ".join(process.cmdline()) for process in alive]
        for process in alive:
            process.kill()
        return names
