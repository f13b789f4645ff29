"""Every use of a name that Metaflow does not make public, so that an upgrade has one place to break.

tests/internals/ holds each patch's contract with Metaflow.
"""

# ruff: noqa: F403
import sys

# Here because all else imports this first. A container gets this package without pip's check.
if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit(
        "Every step of a flow with @multinode needs Python 3.10 or newer, and this one has "
        f"{sys.version.split()[0]}. Choose another image, or another python in @pypi or @conda."
    )

from .artifacts import *
from .aws import *
from .cards import *
from .commands import *
from .datastore import *
from .decorators import *
from .foreach import *
from .kubernetes import *
from .python_warnings import *
