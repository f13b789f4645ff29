"""Why a job waits, in plain words."""

import re

SHORTER = "Ask for less, as in sbatch={'time': '4h'}: a gang that saves goes on in the next job"
# The first match counts. With a cure, the job would wait for ever.
REASONS = [
    (r"^None$|^SchedDefer", "Slurm has not looked at it yet", ""),
    (r"^Resources", "it is next, once enough nodes are free", ""),
    (r"^Priority", "jobs with a higher priority come first", ""),
    (r"^BeginTime|^Cleaning", "its earliest start time has not come", ""),
    (r"^DependencyNever", "a job that it depends on has ended in another way", "Remove the dependency"),
    (r"^Dependency", "it depends on another job", ""),
    (r"^JobHeldUser", "it is held until you say `scontrol release`", ""),
    (r"[Hh]eld|^JobHold", "it is held until an administrator releases it", ""),
    (r"PartitionTimeLimit|MaxWall", "its time limit is longer than a job may have", SHORTER),
    (r"PerJob|PerNode|^MaxMemPerLimit", "it asks for more than one job may have", "Ask for less"),
    (r"^QOSMin", "it asks for less than its QOS requires", "Ask for more, or give another QOS"),
    (r"^Invalid|NotAllowed", "its account or QOS may not be used here", "Give another in sbatch={...}"),
    (r"^BadConstraints", "no nodes fit what it asks for", "Change its resources or its constraint"),
    (r"^Partition(Down|Inactive)", "its partition is not starting jobs", ""),
    (r"^Partition", "its partition has too few nodes in service, or forbids such a job", ""),
    (r"^ReqNodeNotAvail|^NodeDown|DOWN", "nodes that it needs are down, drained or reserved", ""),
    (r"^Reservation", "its reservation is not available", ""),
    (r"^Licenses", "a licence that it needs is in use", ""),
    (r"^(Assoc|QOS|Max)", "you, your account or your QOS have reached a limit", ""),
]


def explain(reason: str) -> tuple[str, str]:
    """The reason in words, and the cure if waiting is none."""
    for pattern, words, cure in REASONS:
        if re.search(pattern, reason):
            return f"{words} ({reason})", cure
    return reason, ""
