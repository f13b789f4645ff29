"""`multinode doctor`: looks at an account for what would keep a gang from running, and starts nothing."""

from .access import check_credentials
from .examination import examine, examine_resources
from .findings import report
from .setup import Setup, Target, profile_setup, profile_targets

__all__ = [
    "Setup",
    "Target",
    "check_credentials",
    "examine",
    "examine_resources",
    "profile_setup",
    "profile_targets",
    "report",
]
