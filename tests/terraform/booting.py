"""Runs a pool's user data with stand-ins for every program that would change the machine."""

import base64
import email
import shutil
import subprocess
from pathlib import Path

from terraform.harness import Stack

RECORDED = ("systemd-run", "install", "mkfs.xfs", "mount", "chmod")
# The first try at each package finds RPM's lock taken, and mdadm is not there before a second.
YUM = '[ -e "$TMPDIR/tried-$3" ] || { : >"$TMPDIR/tried-$3"; exit 1; }; : >"$TMPDIR/has-$3"'
MDADM = '[ -e "$TMPDIR/has-mdadm" ] && echo mdadm "$@"'
HARMLESS = ("awk", "mktemp")


def boot(stack: Stack, pool: str, instance_disks: list[str], folder: Path, yum: str = YUM) -> list[str]:
    """The recorded commands, in order, on an instance that has an EBS root disk and these."""
    programs = folder / "bin"
    programs.mkdir()
    disks = ["/dev/nvme0n1 Amazon Elastic Block Store"]
    disks += [f"{disk} Amazon EC2 NVMe Instance Storage" for disk in instance_disks]
    stand_ins = {name: f'echo {name} "$@"' for name in RECORDED}
    stand_ins |= {"yum": yum, "mdadm": MDADM, "sleep": ":", "tee": 'read line; echo "$line >> $2"'}
    for name, body in (stand_ins | {"lsblk": "echo '{}'".format("\n".join(disks))}).items():
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    for name in HARMLESS:
        (programs / name).symlink_to(str(shutil.which(name)))

    commands = []
    for part in email.message_from_bytes(_user_data(stack, pool)).get_payload():
        assert part.get_content_type() == "text/x-shellscript"
        script = folder / "part"
        script.write_text(part.get_payload())
        script.chmod(0o755)
        # Nothing else is on the path, so a program without a stand-in is not found.
        environment = {"PATH": str(programs), "TMPDIR": str(folder)}
        commands += subprocess.run(
            [script], env=environment, text=True, stdout=subprocess.PIPE
        ).stdout.splitlines()
    return commands


def _user_data(stack: Stack, pool: str) -> bytes:
    arn = stack.outputs()["pools"][pool]["compute_environment"]
    reply = stack.client("batch").describe_compute_environments(computeEnvironments=[arn])
    template = reply["computeEnvironments"][0]["computeResources"]["launchTemplate"]
    (version,) = stack.client("ec2").describe_launch_template_versions(
        LaunchTemplateId=template["launchTemplateId"], Versions=[template["version"]]
    )["LaunchTemplateVersions"]
    return base64.b64decode(version["LaunchTemplateData"]["UserData"])
