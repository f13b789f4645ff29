"""Runs Terraform on a scratch copy of infra/terraform, against a moto server on loopback and nothing else."""

import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import boto3
import pytest
from botocore.config import Config

SOURCE = Path(__file__).parents[2] / "infra" / "terraform"
ADD_ON = "examples/add-to-terraform-aws-metaflow"
REGION = "us-east-1"

Json = dict[str, Any]
PROVIDERS: list[subprocess.Popen[str]] = []


def tools() -> Path:
    """Where .ci/install-terraform put the programs. Without them the test is skipped, or fails in CI."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    directory = Path(os.environ.get("MULTINODE_TERRAFORM_DIR") or cache / "metaflow-multinode" / "terraform")
    if not all((directory / part).exists() for part in ("bin/terraform", "bin/tflint", "plugins")):
        reason = f"terraform, its AWS provider and tflint are not in {directory}: run .ci/install-terraform"
        if os.environ.get("CI"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    return directory.resolve()


@dataclass(frozen=True)
class Plan:
    """What `terraform plan` said. Messages are a diagnostic's detail, in one line."""

    errors: list[str]
    warnings: list[str]
    changes: dict[str, str]  # Action by resource address.


@dataclass(frozen=True)
class Stack:
    """One initialised configuration. Make it with `prepare`."""

    directory: Path
    endpoint: str
    region: str
    environment: Mapping[str, str]

    def run(self, *command: str, check: bool = True) -> str:
        """Run terraform or tflint, and return its standard output."""
        done = subprocess.run(
            command, cwd=self.directory, env=self.environment, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0 or not check, f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}"
        return done.stdout

    def set_variables(self, variables: Mapping[str, Any]) -> None:
        (self.directory / "terraform.tfvars.json").write_text(json.dumps(variables))

    def plan(self, *options: str, **overrides: Any) -> Plan:
        """Plan, with some variables changed for this call only."""
        (self.directory / "overrides.json").write_text(json.dumps(overrides))
        printed = self.run("terraform", "plan", "-json", "-var-file=overrides.json", *options, check=False)
        events = [json.loads(line) for line in printed.splitlines()]
        notes = [event["diagnostic"] for event in events if event["type"] == "diagnostic"]
        changes = [event["change"] for event in events if event["type"] == "planned_change"]
        assert notes or any(event["type"] == "change_summary" for event in events), "plan said nothing"
        return Plan(
            errors=[note["detail"] or note["summary"] for note in notes if note["severity"] == "error"],
            warnings=[note["detail"] or note["summary"] for note in notes if note["severity"] == "warning"],
            changes={change["resource"]["addr"]: change["action"] for change in changes},
        )

    def apply(self) -> Json:
        """Apply, and return the outputs."""
        self.run("terraform", "apply", "-auto-approve", "-parallelism=30")
        return self.outputs()

    def outputs(self) -> Json:
        state = json.loads((self.directory / "terraform.tfstate").read_text())
        return {name: output["value"] for name, output in state["outputs"].items()}

    def destroy(self) -> None:
        self.run("terraform", "destroy", "-auto-approve", "-refresh=false", "-parallelism=30")

    def client(self, service: str) -> Any:
        return client(self.endpoint, service, self.region, self.environment["AWS_ACCESS_KEY_ID"])


def client(endpoint: str, service: str, region: str = REGION, access_key: str = "testing") -> Any:
    """A boto3 client that talks to `endpoint` only."""
    session = boto3.Session(aws_access_key_id=access_key, aws_secret_access_key="testing", region_name=region)
    return session.client(service, endpoint_url=endpoint, config=Config(proxies={}))


@contextmanager
def instance_of(stack: Stack, pool: str) -> Iterator[None]:
    """As Batch starts one for a job."""
    ec2, tags = stack.client("ec2"), [{"ResourceType": "instance", "Tags": [{"Key": "Name", "Value": pool}]}]
    started = ec2.run_instances(ImageId="ami-12c6146b", MinCount=1, MaxCount=1, TagSpecifications=tags)
    try:
        yield
    finally:
        ec2.terminate_instances(InstanceIds=[started["Instances"][0]["InstanceId"]])


def prepare(
    endpoint: str,
    scratch: Path,
    variables: Mapping[str, Any] | None = None,
    *,
    root: str = ".",
    region: str = REGION,
    access_key: str = "testing",
) -> Stack:
    """Copy the configuration into `scratch`, point `root` at `endpoint`, and run `terraform init`.

    The server is a moto with `moto_infra.install()` applied. A `Sandbox(provision=False)` is one too,
    and accepts only the `access_key` in its own environment.
    """
    if urlsplit(endpoint).hostname != "127.0.0.1":
        raise ValueError(f"Terraform is only run against 127.0.0.1, not {endpoint}")
    programs = tools()
    # A developer's own state and variables must not come along: they may describe a real account.
    private = shutil.ignore_patterns(".terraform*", "*.tfstate*", "*.tfvars*", "*override.tf")
    directory = Path(shutil.copytree(SOURCE, scratch / "terraform", ignore=private)) / root
    (directory / "moto.tf.json").write_text(json.dumps({"provider": {"aws": _provider_settings(endpoint)}}))

    # With no way to install a provider, no registry is asked for one.
    (settings := scratch / "terraformrc").write_text("provider_installation {}\n")

    # Nothing is inherited, so neither are real credentials.
    environment = {
        "PATH": f"{programs / 'bin'}{os.pathsep}{os.defpath}",
        "HOME": str(scratch),
        "TF_CLI_CONFIG_FILE": str(settings),
        "GOGC": "800",  # Collecting garbage is much of the time.
        "TF_CLI_ARGS": "-no-color",
        "TF_INPUT": "0",
        "CHECKPOINT_DISABLE": "1",
        "TFLINT_DISABLE_VERSION_CHECK": "1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": region,
        "AWS_ACCESS_KEY_ID": access_key,
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    stack = Stack(directory, endpoint, region, environment | _serve_provider(programs, environment))
    stack.set_variables(variables or {})
    stack.run("terraform", "init")
    return stack


def _serve_provider(programs: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Terraform would hash the provider's 1.3 GB for each command, and start it three times."""
    (program,) = programs.glob("plugins/**/terraform-provider-aws_*")
    command = ["setpriv", "--pdeathsig", "KILL", program, "-debug"]
    quiet = {"TF_LOG_PROVIDER": "off", "TF_LOG_SDK": "off", "TF_LOG": "off"}
    server = subprocess.Popen(
        command, env=environment | quiet, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    PROVIDERS.append(server)
    line = next(line for line in server.stdout if "TF_REATTACH_PROVIDERS=" in line)
    return dict([shlex.split(line)[0].split("=", 1)])


def stop_providers() -> None:
    while PROVIDERS:
        with PROVIDERS.pop() as server:
            server.kill()


def apply_stack(
    endpoint: str, scratch: Path, variables: Mapping[str, Any] | None = None, *, access_key: str = "testing"
) -> Json:
    """Apply the main configuration in us-east-1, and return its outputs."""
    return prepare(endpoint, scratch, variables, access_key=access_key).apply()


def save_profile(outputs: Json, home: Path) -> dict[str, str]:
    """Save the profile as a user would, and return the variables that make Metaflow read it."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "config_multinode.json").write_text(outputs["metaflow_profile_json"])
    return {"METAFLOW_HOME": str(home), "METAFLOW_PROFILE": "multinode"}


def _provider_settings(endpoint: str) -> Json:
    return {
        "skip_metadata_api_check": True,
        "s3_use_path_style": True,
        # Enough for a connection that closes under a reply, yet a call that moto lacks fails in seconds.
        "max_retries": 3,
        # S3 Control puts the account id before the host name. Through a proxy, that name is never looked up.
        "http_proxy": endpoint,
        "https_proxy": endpoint,
    }
