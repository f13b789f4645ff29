"""Has `run["train"].task`, and so `card view train`, give a gang's node 0. `import metaflow` loads this last.

Metaflow gives the task that was registered last. Node 0 is the first, since the other nodes are named after
it, and the metadata service lets nobody change that time. Every code package has this module, so it must run
on any Python.
"""

import re as _re

from metaflow import client as _client

# Metaflow shows these two in its version, and copies the public names of this module into its own.
__mf_extensions__ = "multinode"
__version__ = "0.1.0"


def _task(step: _client.Step) -> "_client.Task | None":
    return min(step, key=lambda task: bool(_re.search(r"-node-\d+$", task.id)), default=None)


_client.Step.task = property(_task, doc=_client.Step.task.__doc__)
