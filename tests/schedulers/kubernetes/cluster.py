"""The cluster of the tests: a private one, or with MULTINODE_TEST_IMAGE the one that KUBECONFIG names.

Each test has a namespace of its own, in which flows run under the Role that the project ships.
"""

import json
import os
import subprocess
import time
import uuid
from contextlib import contextmanager

import pytest
from gang_flow import gang_flow
from harness import PATIENCE, ROOT, Workspace, local_environment
from schedulers.kubernetes import private_cluster
from schedulers.namespaces import ISOLATED

TYPE_LABEL = "node.kubernetes.io/instance-type"
ZONE_LABEL = "topology.kubernetes.io/zone"
OWN_IMAGE = os.environ.get("MULTINODE_TEST_IMAGE")
SMALL = {
    "METAFLOW_KUBERNETES_CPU": "0.1",
    "METAFLOW_KUBERNETES_MEMORY": "1000",
    "METAFLOW_KUBERNETES_DISK": "100",
}
CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_DEFAULT_REGION")


class Cluster:
    def __init__(self, environ, enter=(), kubectl="kubectl"):
        """`enter` goes before a command that has to reach the cluster."""
        self.environ, self.enter, self._kubectl = environ, list(enter), kubectl

    def kubectl(self, *arguments, given=None):
        command = [*self.enter, self._kubectl, *arguments]
        done = subprocess.run(
            command, input=given and json.dumps(given), env=self.environ, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    @contextmanager
    def posing_as_p4d(self):
        if OWN_IMAGE:
            pytest.skip("it needs the privilege to relabel nodes")
        devices = {"status": {"capacity": {"nvidia.com/gpu": "8", "vpc.amazonaws.com/efa": "4"}}}
        for node in private_cluster.NODES:
            self.kubectl("patch", "node", node, "--subresource=status", f"--patch={json.dumps(devices)}")
        self.kubectl(
            "label", "nodes", "--all", "--overwrite", f"{TYPE_LABEL}=p4d.24xlarge", f"{ZONE_LABEL}=a"
        )
        try:
            yield
        finally:
            self.kubectl("label", "nodes", "--all", f"{TYPE_LABEL}-", f"{ZONE_LABEL}-")

    @contextmanager
    def cut_off(self, node):
        if OWN_IMAGE:
            pytest.skip("it needs the privilege to cut a node off")
        subprocess.run([*self.enter, "ip", "link", "set", node, "down"], check=True)
        try:
            yield
        finally:
            subprocess.run([*self.enter, "ip", "link", "set", node, "up"], check=True)
            self.kubectl("wait", "--for=condition=Ready", f"--timeout={PATIENCE}s", "node", node)


@contextmanager
def any_cluster(folder):
    if OWN_IMAGE:
        yield Cluster(os.environ | {"METAFLOW_KUBERNETES_CONTAINER_IMAGE": OWN_IMAGE})
        return
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("a private cluster needs the privilege to make namespaces")
    if not private_cluster.KUBECTL.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run .ci/install-cluster first")
    environ = {k: v for k, v in local_environment(folder).items() if "proxy" not in k.lower()} | {
        "KUBECONFIG": str(folder / "kubeconfig"),
        "KUBECACHEDIR": str(folder / "cache"),
        **dict.fromkeys(CREDENTIALS[:2], "tests"),
        "AWS_DEFAULT_REGION": "us-east-1",
        "METAFLOW_DATASTORE_SYSROOT_S3": "s3://tests/metaflow",
        "METAFLOW_KUBERNETES_CONTAINER_IMAGE": private_cluster.IMAGE,
        "METAFLOW_S3_WORKER_COUNT": "1",
        "METAFLOW_S3_ENDPOINT_URL": private_cluster.S3_ENDPOINT,
    }
    with private_cluster.running(folder) as enter:
        make_bucket = [
            "curl",
            "--silent",
            "--fail",
            "--request",
            "PUT",
            f"{private_cluster.S3_ENDPOINT}/tests",
        ]
        subprocess.run([*enter, *make_bucket], env=environ, check=True, stdout=subprocess.DEVNULL)
        yield Cluster(environ, enter, private_cluster.KUBECTL)


class Namespace(Workspace):
    def __init__(self, cluster, folder):
        self.cluster, self.name = cluster, f"multinode-test-{uuid.uuid4().hex[:8]}"
        own = {
            "KUBECONFIG": str(folder / "kubeconfig"),
            "METAFLOW_DEFAULT_DATASTORE": "s3",
            "METAFLOW_KUBERNETES_NAMESPACE": self.name,
            "METAFLOW_KUBERNETES_SECRETS": "datastore",
        }
        super().__init__(folder / "flows", cluster.environ | SMALL | own, cluster.enter)
        cluster.kubectl("create", "namespace", self.name)
        literals = (f"--from-literal={name}={self.env[name]}" for name in CREDENTIALS if name in self.env)
        self.kubectl("create", "secret", "generic", "datastore", *literals)
        self.kubectl("apply", "--filename", ROOT / "infra/kubernetes/role.yaml")
        self.kubectl("create", "serviceaccount", "user")
        self.kubectl(
            "create", "rolebinding", "user", "--role=metaflow-multinode", f"--serviceaccount={self.name}:user"
        )
        config = json.loads(self.kubectl("config", "view", "--minify", "--flatten", "--output=json"))
        config["users"][0]["user"] = {"token": self.kubectl("create", "token", "user").strip()}
        (folder / "kubeconfig").write_text(json.dumps(config))

    def kubectl(self, *arguments, given=None):
        return self.cluster.kubectl("--namespace", self.name, *arguments, given=given)

    def start_gang(self, body="", *, kubernetes="", above=(), env=None, arguments=(), **options):
        """The flow's other steps run here, which is quicker."""
        flow = gang_flow(self, body, above=[*above, f"@metaflow.kubernetes({kubernetes})"], **options)
        return self.start(flow, "run", *arguments, env=env)

    def items(self, kinds):
        return json.loads(self.kubectl("get", kinds, "--output=json"))["items"]

    def pod(self, index):
        """The one that runs."""
        index_of = "batch.kubernetes.io/job-completion-index"
        running = (pod for pod in self.items("pods") if pod["status"]["phase"] == "Running")
        (found,) = (pod for pod in running if pod["metadata"]["annotations"][index_of] == str(index))
        return found

    def evict(self, index):
        """As a drain does. Returns the pod's name."""
        name = self.pod(index)["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{self.name}/pods/{name}/eviction"
        self.kubectl("create", "--raw", path, "--filename=-", given=eviction)
        return name

    def until_there_are_no(self, kinds):
        deadline = time.monotonic() + PATIENCE
        while left := self.items(kinds):
            assert time.monotonic() < deadline, [each["metadata"]["name"] for each in left]
            time.sleep(1.5)


@contextmanager
def namespace(cluster, folder):
    """Nothing may be left in it."""
    workspace = Namespace(cluster, folder)
    try:
        yield workspace
        assert workspace.survivors() == []
        workspace.until_there_are_no("jobs,pods,networkpolicies")
    finally:
        cluster.kubectl("delete", "namespace", workspace.name, "--wait=false")
