"""What `create` compiles, and what it refuses."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from harness import Command
from sandbox.jobs import FLOWS as STOCK_FLOWS
from sandbox.jobs import Jobs
from schedulers.step_functions.deployed import FLOWS, definition

from metaflow_multinode_sandbox import account
from metaflow_multinode_sandbox.containers.image import Images

FLOW = """
from metaflow import FlowSpec, batch, environment, multinode, step

class RefusedFlow(FlowSpec):
    @step
    def start(self):
        self.items = [0]
        self.next(self.train, foreach="items")

    {decorator}
    @multinode(framework="none")
    @step
    def train(self):
        self.next(self.join)

    @step
    def join(self, inputs):
        self.next(self.end)

    @step
    def end(self):
        pass

RefusedFlow()
"""


def refusal(cloud, decorator="", env=None):
    flow = cloud.write("refused.py", FLOW.format(decorator=decorator))
    output = cloud.run(flow, "--no-pylint", "step-functions", "create", env=env, ok=False).output
    assert "Traceback" not in output
    return " ".join(output[output.index("Step train:") :].split())


def test_a_spot_queue_is_refused(aws, cloud):
    queue = Jobs(aws).queue(type="SPOT", allocationStrategy="SPOT_CAPACITY_OPTIMIZED")
    assert "on-demand" in refusal(cloud, f"@batch(queue={queue!r})")
    assert aws.calls("states:CreateStateMachine") == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("decorator", "message"),
    [
        ("@environment(vars={'BULK': 'x' * 8000})", "allows 7400. Move large values out of @environment"),
        (
            "@batch(host_volumes=[f'/data/{n}' for n in range(400)])",
            "allows 24576. Give @batch fewer volumes",
        ),
        (
            # A wide space is allowed in a tag, and takes six bytes in the request.
            "@batch(aws_batch_tags={f'{n}': '\\u3000' * 250 for n in range(40)})",
            "allows 30720. Shorten aws_batch_tags",
        ),
    ],
    ids=["overrides", "definition", "request"],
)
def test_what_is_too_large_for_batch_is_refused_with_the_fix(cloud, decorator, message):
    assert message in refusal(cloud, decorator)


@pytest.mark.slow
def test_an_ordinary_step_that_is_too_large_is_refused_unless_compressing_fixes_it(cloud):
    source = FLOW.format(decorator="").replace(
        "@step", "@environment(vars={'BULK': 'x' * 4000})\n    @step", 1
    )
    flow = cloud.write("bulky.py", source)
    output = cloud.run(flow, "step-functions", "create", ok=False).output
    assert re.search("Step start: .* allows 8192. Deploy with --compress-state-machine", output)
    definition(cloud, flow, "--compress-state-machine")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("QUEUE", "sandbox-p4d", "has only GPU instances"),
        ("QUEUE", "misspelt", "launcher cannot run: there is no Batch queue 'misspelt'"),
        ("CPU", "0.5", "only Fargate gives a job part of a vCPU"),
    ],
    ids=["gpu-queue", "no-queue", "half-a-vcpu"],
)
def test_a_launcher_that_should_not_or_could_not_run_is_refused(cloud, setting, value, message):
    name = f"METAFLOW_MULTINODE_LAUNCHER_{setting}"
    assert re.search(f"{message}.*{name}", refusal(cloud, env={name: value}))


@pytest.mark.slow
def test_a_launcher_that_may_land_on_a_gpu_instance_draws_a_warning(aws, cloud):
    mixed = {"METAFLOW_MULTINODE_LAUNCHER_QUEUE": Jobs(aws).queue(instanceTypes=["m5", "g5.xlarge"])}
    created = cloud.run(FLOWS / "endless_flow.py", "step-functions", "create", "--only-json", env=mixed)
    assert "launcher may hold a g5.xlarge" in created.output


@pytest.mark.slow
def test_cfn_lint_accepts_the_definition_with_either_kind_of_map(cloud):
    import cfnlint.api

    inline = definition(cloud, FLOWS / "shapes_flow.py")
    machines = {
        "Inline": inline,
        "Distributed": definition(cloud, FLOWS / "shapes_flow.py", "--use-distributed-map"),
        "Broken": inline | {"StartAt": "nowhere"},
    }
    resources = {
        name: {
            "Type": "AWS::StepFunctions::StateMachine",
            "Properties": {"Definition": machine, "RoleArn": account.STEP_FUNCTIONS_ROLE},
        }
        for name, machine in machines.items()
    }
    found = cfnlint.api.lint(json.dumps({"Resources": resources}), regions=[account.REGION])
    # This rule has the schema of the States Language.
    assert {match.path[1] for match in found if match.rule.id == "E3601"} == {"Broken"}, found


def test_only_json_deploys_nothing_and_the_launchers_size_is_a_setting(aws, cloud):
    settings = {"METAFLOW_MULTINODE_LAUNCHER_CPU": "2", "METAFLOW_MULTINODE_LAUNCHER_MEMORY": "512"}
    machine = definition(cloud, FLOWS / "endless_flow.py", env=settings)
    assert aws.calls("states:CreateStateMachine") == []
    launcher = machine["States"]["*train"]["Iterator"]["States"]["train"]["Parameters"]
    assert [each["Value"] for each in launcher["ContainerOverrides"]["ResourceRequirements"]] == ["2", "512"]


def without_what_varies(machine):
    """The code package holds this package or not, and Metaflow names two temporary files at random."""
    text = re.sub(r"data/\w\w/(\w{40})|\b\w{40}\b", "PACKAGE", json.dumps(machine, indent=1))
    text = re.sub(r"\+multinode\([\d.]+\)", "", text)  # Metaflow names its extensions in its version.
    return re.sub(r"(parameters|parent_tasks) ([a-z]{10}) && \. `pwd`/\2", r"\1 FILE", text).splitlines()


@pytest.mark.slow
def test_a_flow_without_gangs_compiles_as_it_does_without_this_package(cloud, tmp_path):
    # An image has every package but Metaflow and its extensions.
    python = Images(tmp_path / "images").bin_folder("any") / "python"
    (tmp_path / "stock").mkdir()
    (tmp_path / "stock" / "metaflow").symlink_to(Path(find_spec("metaflow").origin).parent)
    env = cloud.env | {"PYTHONPATH": str(tmp_path / "stock")}

    def stock(*arguments, ok=True):
        return Command([python, *arguments], cloud.folder, env).finish(ok).raw

    assert "ImportError" in stock("-c", "from metaflow import multinode", ok=False)
    flow = cloud.add(STOCK_FLOWS / "nested_flow.py")
    # Deployed once, so that both get the same production token.
    cloud.run(flow, "step-functions", "create")
    without = stock(flow, "--quiet", "step-functions", "create", "--only-json")
    assert without_what_varies(definition(cloud, flow)) == without_what_varies(json.loads(without))
