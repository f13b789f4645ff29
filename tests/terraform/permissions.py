"""Answers whether the policies on an applied role allow a call. moto itself enforces none."""

from fnmatch import fnmatchcase
from typing import Any

from terraform.harness import Json

from metaflow_multinode_sandbox import Call, Job, account

# S3's calls whose permission has another name.
S3_PERMISSIONS = {
    "HeadObject": "GetObject",
    "DeleteObjects": "DeleteObject",
    "ListObjectsV2": "ListBucket",
    "CreateMultipartUpload": "PutObject",
    "UploadPart": "PutObject",
    "CompleteMultipartUpload": "PutObject",
}
# How a resource's name becomes an ARN. The calls that are absent are checked against "*".
RESOURCE_KINDS = {
    "batch:RegisterJobDefinition": "job-definition/",
    "batch:SubmitJob": "job-queue/",
    "batch:TerminateJob": "job/",
    "dynamodb:GetItem": "table/",
    "dynamodb:PutItem": "table/",
    "dynamodb:UpdateItem": "table/",
    "events:PutRule": "rule/",
    "events:PutTargets": "rule/",
    "logs:GetLogEvents": "log-group:",
    "states:CreateStateMachine": "stateMachine:",
    "states:StartExecution": "stateMachine:",
}


def needs(call: Call, jobs: list[Job]) -> list[tuple[str, str]]:
    """The actions and resources that IAM checks for a call that the sandbox has logged."""
    if call.service == "s3":
        return [(f"s3:{S3_PERMISSIONS.get(call.action, call.action)}", str(call.resource).rstrip("/"))]
    if call.name not in RESOURCE_KINDS:
        return [(call.name, "*")]
    resource = str(call.resource)
    if not resource.startswith("arn:"):
        prefix = f"arn:aws:{call.service}:{account.REGION}:{account.ACCOUNT_ID}:{RESOURCE_KINDS[call.name]}"
        resource = prefix + resource
    if call.service == "logs":  # The log of calls has no stream, so that of any job may be meant.
        return [(call.name, f"{resource}:log-stream:{job.definition['jobDefinitionName']}/") for job in jobs]
    found = [(call.name, resource)]
    if call.name == "batch:SubmitJob":
        for job in (job for job in jobs if job.request["jobQueue"] == call.resource):
            checked = [resource, job.definition["jobDefinitionArn"], job.description["jobArn"]]
            actions = [call.name, *(["batch:TagResource"] if job.request.get("tags") else [])]
            found += [(action, each) for action in actions for each in checked]
    return found


def role_statements(iam: Any, role_arn: str) -> list[Json]:
    """The statements of a role's inline policies, as IAM holds them."""
    role = role_arn.rpartition("/")[2]
    return [
        statement
        for name in iam.list_role_policies(RoleName=role)["PolicyNames"]
        for statement in iam.get_role_policy(RoleName=role, PolicyName=name)["PolicyDocument"]["Statement"]
    ]


def allows(statements: list[Json], action: str, resource: str) -> bool:
    """Evaluate the only kind of statement that the stack writes: an Allow of lists, with no condition."""
    for statement in statements:
        assert statement.keys() == {"Sid", "Effect", "Action", "Resource"}, statement
        assert statement["Effect"] == "Allow", statement
    return any(
        any(fnmatchcase(action, pattern) for pattern in statement["Action"])
        and any(fnmatchcase(resource, pattern) for pattern in statement["Resource"])
        for statement in statements
    )
