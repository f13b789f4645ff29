"""A real slurmctld, and three nodes with slurmd and sshd, in namespaces of their own.

This file is process 1 of the login host and of each node. The programs come from .ci/install-slurm. All
machines share their files, apart from those in PRIVATE. The GPUs are names only, and no cgroup limits a job.
"""

import os
import stat
import sys
import sysconfig
from pathlib import Path

from schedulers.namespaces import HUB, TESTS, boot, make_hub, plug_in, run, start, until_it_works

PROGRAMS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "metaflow-multinode/slurm"
NODES = ("node1", "node2", "node3")
USER, UID = "member", 4321
PRIVATE = ("/run/own", "/var/tmp", "/dev/shm")
SLURM_CONF = """\
ClusterName=tests
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/own/spool
SlurmdPidFile=/run/own/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
PropagateResourceLimits=NONE
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=500
GresTypes=gpu,shard
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
# Far shorter than on a real cluster. cred_expire is how long a requeued job waits.
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdTimeout=20
KillWait=20
AuthInfo=cred_expire=5
NodeName=node[1-3] CPUs=4 RealMemory=8000 Gres=gpu:toy:1,shard:4
PartitionName=usual Nodes=ALL Default=YES GraceTime=60
PartitionName=brief Nodes=ALL MaxTime=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def _let_user_reach(paths):
    """Here alone, a closed folder above one of them, such as /root, gives way to one with only these."""
    opened = {path: os.open(path, os.O_PATH) for path in sorted({Path(each).resolve() for each in paths})}
    for path, fd in opened.items():
        for above in reversed(path.parents):
            if above.exists() and not above.stat().st_mode & stat.S_IXOTH:
                run(f"mount -t tmpfs -o mode=755 tmpfs {above}")
        if not path.exists():
            path.mkdir(parents=True)
            run(f"mount --no-canonicalize --bind /proc/1/fd/{fd} {path}")


def _own_disks():
    run(*(f"mount -t tmpfs tmpfs {path}" for path in PRIVATE))


def _configure(home):
    def add(path, *lines):
        with open(path, "a") as file:
            file.writelines(f"{line}\n" for line in lines)

    Path("/etc/nsswitch.conf").write_text("hosts: files\n")
    Path("/etc/hosts").write_text(f"127.0.0.1 localhost\n{HUB} login\n")
    add("/etc/hosts", *(f"10.77.0.{number} {name}" for number, name in enumerate(NODES, 1)))
    add("/etc/passwd", f"{USER}:*:{UID}:{UID}::{home}:/bin/sh", "sshd:*:4322:4322::/run/sshd:/bin/false")
    add("/etc/group", f"{USER}:x:{UID}:")
    run(
        f"mkdir -p /etc/slurm /etc/ssh {home}/.ssh",
        "mungekey --keyfile /run/munge/key",
        "mknod /run/gpu c 1 3",
    )
    add("/etc/slurm/slurm.conf", SLURM_CONF)
    add("/etc/slurm/gres.conf", "Name=gpu Type=toy File=/run/gpu Flags=nvidia_gpu_env", "Name=shard Count=4")
    add("/etc/slurm/cgroup.conf", "CgroupPlugin=cgroup/v1")
    for key in ("/run/host_key", f"{home}/.ssh/id_ed25519"):
        assert os.spawnlp(os.P_WAIT, "ssh-keygen", "ssh-keygen", "-q", "-ted25519", "-N", "", "-f", key) == 0
    run(f"cp {home}/.ssh/id_ed25519.pub {home}/.ssh/authorized_keys")
    add(f"{home}/.ssh/known_hosts", f"{','.join(NODES)} {Path('/run/host_key.pub').read_text()}")
    add(f"{home}/.ssh/config", "Host second", "HostName node2")
    add("/run/sshd_config", "HostKey /run/host_key", "PidFile none", "StrictModes no")
    run(f"chown -R {USER}: {home}")


def _login_host():
    folder = Path.cwd()
    make_hub()
    run(
        "hostname login",
        "chmod 755 /run",
        "mkdir /run/etc /run/work /run/own /run/state /run/munge /run/sshd",
    )
    run(
        f"mount -t overlay -o lowerdir={PROGRAMS}/usr:/usr overlay /usr",
        "mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/work overlay /etc",
    )
    _let_user_reach([sys.base_prefix, sys.prefix, sysconfig.get_path("purelib"), TESTS.parent, folder])
    os.chdir(folder)
    _own_disks()
    _configure(folder / "home")
    start("munge", "munged --foreground --force --key-file /run/munge/key --seed-file /run/munge/seed")
    until_it_works("munge --no-input")
    start("slurmctld", "slurmctld -D")
    nodes = {}
    while True:
        for number, name in enumerate(NODES, 1):
            if name not in nodes:
                nodes[name] = boot(name, __file__, number)
        until_it_works("srun --partition=urgent --nodes=3 --immediate=5 true")
        print("ready", flush=True)
        # A node's name cuts its power, and an empty line mends all. The end of the input ends everything.
        while name := (line := sys.stdin.readline()).strip():
            run(f"ip link delete {name}")
            nodes.pop(name).kill()
            print("ready", flush=True)
        if not line:
            return


def _node(number):
    name = NODES[number - 1]
    plug_in(name, number)
    _own_disks()
    # As on Debian, a machine's own name stands for its loopback.
    Path("/run/own/hosts").write_text(f"127.0.1.1 {name}\n{Path('/etc/hosts').read_text()}")
    run("mount --bind /run/own/hosts /etc/hosts")
    start(f"{name}-sshd", "/usr/sbin/sshd -D -e -f /run/sshd_config")
    start(f"{name}-slurmd", "slurmd -D -b")
    while True:
        os.wait()


if __name__ == "__main__":
    _node(int(sys.argv[1])) if sys.argv[1:] else _login_host()
