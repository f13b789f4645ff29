#!/bin/bash
# Stripes the instance's NVMe disks and mounts them at /scratch. ECS starts no job before this has ended.
set -euo pipefail

# Without such disks, /scratch is a directory of the root disk.
install -d -m 1777 /scratch

# EBS volumes are NVMe devices too. Only the model tells them apart.
mapfile -t disks < <(lsblk --nodeps --noheadings --paths --output NAME,MODEL | awk '/Instance.Storage/ { print $1 }')
if ((${#disks[@]})); then
    # If a step fails, a node finds that it cannot write here, and says so in its gang's log.
    trap 'mount -t tmpfs -o ro unmounted /scratch' ERR
    # As the instance boots, other programs take RPM's lock, and yum does not wait for it.
    for _ in {1..30}; do yum install -y mdadm && break || sleep 5; done
    # --force allows an array of one disk.
    mdadm --create /dev/md0 --run --force --level=0 --raid-devices="${#disks[@]}" "${disks[@]}"
    # The disks come trimmed, and -K saves trimming them again.
    mkfs.xfs -K /dev/md0
    mount -o noatime /dev/md0 /scratch
    chmod 1777 /scratch
fi
