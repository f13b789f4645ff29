"""A real Kubernetes cluster in namespaces of its own. It has no route out, and changes nothing outside.

`running(folder)` starts this file as process 1 of the cluster, which starts it again for each node. The
programs come from .ci/install-cluster. Without cgroups, the cluster enforces no resource limit.
"""

import hashlib
import json
import os
import platform
import secrets
import subprocess
import sys
import sysconfig
import tarfile
import venv
from contextlib import contextmanager
from pathlib import Path

from schedulers.namespaces import (
    HUB,
    boot,
    first_process,
    make_hub,
    plug_in,
    quicken,
    run,
    start,
    until_it_works,
)

PROGRAMS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "metaflow-multinode/cluster"
KUBECTL = PROGRAMS / "conda/bin/kubectl"
NODES = ("node1", "node2")  # Node n has its pods in 10.77.n.0/24.
S3_ENDPOINT = f"http://{HUB}:9000"
IMAGE = "tests.local/python:1"
# A pod gets these from the code package, or must do without.
NOT_IN_THE_IMAGE = ("kubernetes", "metaflow", "__editable__")
# A kubelet sets these for the whole machine, unless it reads that they are so already.
KUBELET_SYSCTLS = {"vm/overcommit_memory": 1, "kernel/panic": 10, "kernel/panic_on_oops": 1}


@contextmanager
def running(folder):
    """Yields the words that run a command in the cluster's network. `folder` gets `kubeconfig` and logs."""
    _build_image(folder)
    path = [folder / "bin", PROGRAMS / "conda/bin", PROGRAMS / "debian/usr/bin", os.environ["PATH"]]
    env = {"PATH": ":".join(map(str, path)), "KUBECONFIG": str(folder / "kubeconfig")}
    env |= {"HOME": str(folder), "XDG_CACHE_HOME": str(PROGRAMS.parents[1])}
    env["GOGC"] = "300"  # The cluster's programs collect their garbage a third as often.
    with first_process(__file__, folder, env) as cluster:
        yield ["nsenter", f"--net=/proc/{cluster.pid}/ns/net"]


def _build_image(folder):
    """The image is a skeleton. Every container gets /usr and a Python environment as read-only mounts."""
    python, root, packages = folder / "python", folder / "root", Path(sysconfig.get_path("purelib"))
    venv.create(python, symlinks=True)
    for entry in packages.iterdir():
        if not entry.name.startswith(NOT_IN_THE_IMAGE):
            (python / packages.relative_to(sys.prefix) / entry.name).symlink_to(entry)
    bytecode = quicken(python)
    for name in ("etc", "root", "tmp", "usr", "var/tmp"):
        (root / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64", "sbin"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/bash\n")
    with tarfile.open(folder / "layer.tar", "w") as layer:
        layer.add(root, ".")
        layer.add(next(PROGRAMS.glob("debian/**/bin/busybox")), "busybox")
    digest = hashlib.sha256((folder / "layer.tar").read_bytes()).hexdigest()
    environment = [f"PATH={python}/bin:/usr/bin", "LANG=C.UTF-8", "METAFLOW_SKIP_INSTALL_DEPENDENCIES=1"]
    environment.append("METAFLOW_S3_WORKER_COUNT=1")  # Each is a process, and there are few cores.
    _write(
        folder / "config.json",
        os="linux",
        architecture={"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        config={"Env": environment, "Cmd": ["/busybox", "sleep", "inf"]},
        rootfs={"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    )
    listing = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    (folder / "manifest.json").write_text(json.dumps(listing))
    with tarfile.open(folder / "image.tar", "w") as image:
        for name in ("manifest.json", "config.json", "layer.tar"):
            image.add(folder / name, name)
    spec = json.loads(subprocess.check_output([PROGRAMS / "debian/usr/bin/ctr", "oci", "spec"]))
    del spec["process"]["rlimits"]
    for path in map(
        str, ("/usr", "/etc/alternatives", "/etc/ld.so.cache", sys.base_prefix, packages, python)
    ):
        spec["mounts"].append(
            {"type": "bind", "source": path, "destination": path, "options": ["bind", "ro"]}
        )
    spec["mounts"].append(
        {"type": "bind", "source": str(bytecode), "destination": str(bytecode), "options": ["bind"]}
    )
    _write(folder / "container.json", **spec)
    # Only as "rootless" does runc go without cgroups.
    (folder / "bin").mkdir()
    (folder / "bin/runc").write_text(
        f'#!/bin/sh\nexec {PROGRAMS}/debian/usr/sbin/runc --rootless=true "$@"\n'
    )
    (folder / "bin/runc").chmod(0o755)


def _write(path, **content):
    Path(path).write_text(json.dumps(content))


def _control_plane():
    make_hub()
    run(
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=tests -batch "
        f"-addext subjectAltName=IP:{HUB}"
    )
    Path("tokens.csv").write_text(f"{(token := secrets.token_hex())},admin,admin,system:masters\n")
    server = {"server": f"https://{HUB}", "certificate-authority": os.path.abspath("cert.pem")}
    _write(
        "kubeconfig",
        clusters=[{"name": "tests", "cluster": server}],
        users=[{"name": "admin", "user": {"token": token}}],
        contexts=[{"name": "tests", "context": {"cluster": "tests", "user": "admin"}}],
        **{"current-context": "tests"},
    )
    start("s3", f"{sys.executable} -m moto.server --host {HUB} --port 9000")
    start("etcd", "etcd --data-dir /run/etcd")
    start(
        "api-server",
        f"kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address={HUB} --secure-port=443 "
        "--authorization-mode=RBAC --token-auth-file=tokens.csv --service-cluster-ip-range=10.77.255.0/24 "
        "--tls-cert-file=cert.pem --tls-private-key-file=key.pem --service-account-issuer=tests "
        "--service-account-key-file=cert.pem --service-account-signing-key-file=key.pem "
        "--enable-priority-and-fairness=false",
    )
    until_it_works("kubectl get --raw /readyz")
    shared = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0"
    start("scheduler", f"kube-scheduler {shared}")
    start(
        "controllers",
        f"kube-controller-manager {shared} --root-ca-file=cert.pem "
        "--service-account-private-key-file=key.pem --node-monitor-grace-period=25s "
        "--flex-volume-plugin-dir=/run/plugins",
    )
    for number, name in enumerate(NODES, 1):
        boot(name, __file__, number)
        run(f"ip route add 10.77.{number}.0/24 via 10.77.0.{number}")
    until_it_works(f"kubectl wait --for=condition=Ready --timeout=5s node {' '.join(NODES)}")
    until_it_works(f"bash -c :>/dev/tcp/{HUB}/9000")
    print("ready", flush=True)
    sys.stdin.read()  # However the tests end, this does, and with process 1 all the rest.


def _node(number):
    name, folder = NODES[number - 1], Path.cwd()
    plug_in(name, number)
    for path in ("/run", "/var/lib", "/var/log"):
        run(f"mount -t tmpfs -o size=500G tmpfs {path}")  # The size is what the node offers as its disk.
    for setting, value in KUBELET_SYSCTLS.items():
        (own := Path("/run", Path(setting).name)).write_text(f"{value}\n")
        run(f"mount --bind {own} /proc/sys/{setting}")
    run(f"ip route add 10.77.0.0/16 via {HUB}", "mkdir /run/cni")
    addresses = {"type": "host-local", "subnet": f"10.77.{number}.0/24", "routes": [{"dst": "10.77.0.0/16"}]}
    bridge = {"type": "bridge", "isGateway": True, "ipam": addresses}
    _write("/run/cni/pods.conflist", cniVersion="0.4.0", name="pods", plugins=[bridge])
    Path("/run/containerd.toml").write_text(f"""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        disable_apparmor = true
        disable_cgroup = true
        restrict_oom_score_adj = true
        sandbox_image = "{IMAGE}"
        cni.bin_dir = "{PROGRAMS}/debian/usr/lib/cni"
        cni.conf_dir = "/run/cni"
        containerd.snapshotter = "native"
        containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
        containerd.runtimes.runc.base_runtime_spec = "{folder}/container.json"
    """)
    start(f"{name}-containerd", "containerd --config /run/containerd.toml")
    until_it_works("ctr --namespace k8s.io images import --snapshotter native image.tar")
    # There is no DNS, and no limit that cgroups would have to keep.
    _write(
        "/run/kubelet.json",
        apiVersion="kubelet.config.k8s.io/v1beta1",
        kind="KubeletConfiguration",
        authentication={"webhook": {"enabled": False}},
        authorization={"mode": "AlwaysAllow"},
        cgroupsPerQOS=False,
        enforceNodeAllocatable=[],
        evictionHard={"memory.available": "0%"},
        failSwapOn=False,
        imageGCHighThresholdPercent=100,
        makeIPTablesUtilChains=False,
        nodeLeaseDurationSeconds=16,
        oomScoreAdj=0,
        resolvConf="",
        volumePluginDir="/run/plugins",
    )
    start(
        f"{name}-kubelet",
        f"kubelet --config=/run/kubelet.json --kubeconfig=kubeconfig --node-ip=10.77.0.{number}",
    )
    while True:
        os.wait()  # As process 1, it collects the containers' shims.


if __name__ == "__main__":
    _node(int(sys.argv[1])) if sys.argv[1:] else _control_plane()
