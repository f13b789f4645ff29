"""Runs Metaflow's own metadata service and a PostgreSQL, from the checkout that VARIABLE names."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

VARIABLE = "MULTINODE_METADATA_SERVICE_DIR"
IS_INSTALLED = bool(os.environ.get(VARIABLE))
HOME = Path(os.environ.get(VARIABLE, "")).absolute()
MIGRATIONS = HOME / "services/migration_service/migration_files"


@contextmanager
def running():
    """Yields the service's URL, on loopback. The database has only a socket, in a temporary folder."""
    programs = Path(subprocess.check_output(["pg_config", "--bindir"], text=True).strip())
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="postgres-"))
        # PostgreSQL refuses to run as root.
        owner = {"cwd": folder, "user": "nobody" if os.geteuid() == 0 else None, "env": {"LC_ALL": "C"}}
        if owner["user"]:
            shutil.chown(folder, owner["user"])
        initdb = [programs / "initdb", "-N", "--auth=trust", "--encoding=UTF8", "-U", "postgres", "data"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **owner)
        postgres = [programs / "postgres", "-D", "data", "-F", "-h", "", "-k", folder]
        _start(stack, postgres, Path(folder, "database.log"), "ready to accept connections", **owner)

        schema = "".join(path.read_text().split("-- +goose Down")[0] for path in sorted(MIGRATIONS.iterdir()))
        psql = [programs / "psql", "-X", "-h", folder, "-U", "postgres", "-v", "ON_ERROR_STOP=1"]
        subprocess.run(psql, input=schema, text=True, check=True, stdout=subprocess.DEVNULL, **owner)

        server = [HOME / ".venv/bin/python", "-u", "-m", "services.metadata_service.server"]
        env = {"MF_METADATA_DB_HOST": folder, "MF_METADATA_HOST": "127.0.0.1", "MF_METADATA_PORT": "0"}
        address = _start(
            stack, server, Path(folder, "service.log"), r"serving on .* (\d+)\)", env=env, cwd=HOME
        )
        yield f"http://127.0.0.1:{address[1]}"


def _start(stack, command, log, ready, **options):
    """Returns the match of `ready` in the process's output."""
    process = subprocess.Popen(
        command, stdout=stack.enter_context(log.open("w")), stderr=subprocess.STDOUT, **options
    )
    stack.callback(process.wait)
    stack.callback(process.terminate)
    while not (found := re.search(ready, log.read_text())):
        assert process.poll() is None, log.read_text()
        time.sleep(0.05)
    return found
