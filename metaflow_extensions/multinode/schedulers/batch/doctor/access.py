"""Whether the user, the nodes and a deployed gang's launcher may do their work."""

import contextlib
from collections.abc import Sequence

from metaflow import metaflow_config as config

from .... import internals, settings
from ....gang.errors import GangError
from ....storage.s3 import split_s3_url
from ...findings import Finding, failure, ok, warning
from ...interface import Unavailable
from ..api import NO_JOB, AccessDenied, ask, aws_errors, connect
from ..preflight import check_launcher_queue
from ..queues import Catalogue, Queue
from .pool import Setup

PROBE_KEY = "multinode-doctor"


def check_credentials() -> Finding:
    try:
        region = connect("batch").meta.region_name
        arn = ask(connect("sts", tries=2), "get_caller_identity", "Arn")
    except GangError as error:
        return failure(str(error))
    return ok(f"{arn} in {region}")


def datastore(setup: Setup) -> Finding:
    if not setup.datastore_root:
        return failure(
            "gangs on Batch need an S3 datastore. Set METAFLOW_PROFILE to your AWS profile for Metaflow, or "
            "set METAFLOW_DEFAULT_DATASTORE=s3 and METAFLOW_DATASTORE_SYSROOT_S3"
        )
    bucket, key = _probe_object(setup.datastore_root)
    encryption = config.S3_SERVER_SIDE_ENCRYPTION
    try:
        with aws_errors("s3:PutObject"):
            s3 = internals.s3_client()
            s3.put_object(
                Bucket=bucket, Key=key, **{"ServerSideEncryption": encryption} if encryption else {}
            )
        with aws_errors("s3:GetObject"):
            s3.get_object(Bucket=bucket, Key=key)["Body"].read()
    except GangError as error:
        fix = "" if isinstance(error, AccessDenied) else ". Check METAFLOW_DATASTORE_SYSROOT_S3"
        return failure(f"{setup.datastore_root} cannot be used: {str(error).rstrip('.')}{fix}")
    # Metaflow itself never deletes, so a user need not be allowed to.
    with contextlib.suppress(GangError), aws_errors("s3:DeleteObject"):
        s3.delete_object(Bucket=bucket, Key=key)
    return ok(f"{setup.datastore_root} can be written and read")


def own_permissions(catalogue: Catalogue, queues: Sequence[Queue]) -> Finding:
    """Under `run`, the user is the launcher. Only its calls that change nothing can be tried."""
    try:
        catalogue.batch("describe_job_definitions", "jobDefinitions", jobDefinitionName=PROBE_KEY)
        catalogue.batch("describe_jobs", "jobs", jobs=[NO_JOB])
        for queue in queues[:1]:
            with aws_errors("batch:ListJobs"):
                catalogue.client("batch").list_jobs(jobQueue=queue.name, maxResults=1)
    except AccessDenied as denied:
        return failure(str(denied))
    return ok("you may find and watch jobs")


def job_role(setup: Setup, role: str) -> Finding:
    return _simulate(role, _datastore_calls(setup), "may use the datastore")


def launcher_role(setup: Setup, queues: Sequence[Queue]) -> Finding:
    assert setup.launcher_role
    arns = [queue.described["jobQueueArn"] for queue in queues]
    batch = arns[0].rpartition(":")[0]
    job = f"{batch}:job/{NO_JOB}"
    submit = ["batch:SubmitJob", *["batch:TagResource"] * bool(config.BATCH_EMIT_TAGS)]
    calls = [
        *[(submit, arn) for arn in (*arns, f"{batch}:job-definition/metaflow_multinode_0:1", job)],
        (["batch:DescribeJobs", "batch:ListJobs"], "*"),
        (["batch:TerminateJob"], job),
        *_datastore_calls(setup),
    ]
    if setup.table:
        calls.append(
            (["dynamodb:UpdateItem"], f"{batch.replace(':batch:', ':dynamodb:')}:table/{setup.table}")
        )
    return _simulate(setup.launcher_role, calls, "may start, watch and stop a deployed gang")


def launcher_queue(setup: Setup, catalogue: Catalogue) -> Finding:
    assert setup.launcher_queue
    cpu, doubts = settings.launcher_cpu(), list[str]()
    try:
        check_launcher_queue(catalogue, setup.launcher_queue, cpu, doubts.append)
    except (AccessDenied, Unavailable):
        raise
    except GangError as error:
        return failure(str(error))
    return warning(doubts[0]) if doubts else ok(f"{setup.launcher_queue} takes jobs")


def _probe_object(datastore_root: str) -> tuple[str, str]:
    return split_s3_url(f"{datastore_root.rstrip('/')}/{PROBE_KEY}")


def _datastore_calls(setup: Setup) -> list[tuple[list[str], str]]:
    if not setup.datastore_root:
        return []
    partition = connect("iam").meta.partition
    bucket, key = _probe_object(setup.datastore_root)
    arn = f"arn:{partition}:s3:::{bucket}"
    return [(["s3:GetObject", "s3:PutObject"], f"{arn}/{key}"), (["s3:ListBucket"], arn)]


def _simulate(role: str, calls: Sequence[tuple[list[str], str]], success: str) -> Finding:
    iam, name = connect("iam", tries=2), role.rpartition("/")[2]
    denied: dict[str, bool] = {}  # and whether that is certain
    for actions, resource in calls:
        with aws_errors("iam:SimulatePrincipalPolicy"):
            try:
                results = iam.simulate_principal_policy(
                    PolicySourceArn=role, ActionNames=actions, ResourceArns=[resource]
                )["EvaluationResults"]
            except iam.exceptions.NoSuchEntityException:
                return failure(f"there is no role {role}. Correct it in the Metaflow profile")
        for result in (each for each in results if each["EvalDecision"] != "allowed"):
            action = result["EvalActionName"]
            # The simulator knows neither the values for conditions nor a bucket's or table's own policy.
            is_certain = action.startswith("batch:") and not result.get("MissingContextValues")
            by_organisation = result.get("OrganizationsDecisionDetail", {}).get("AllowedByOrganizations")
            denied[action] = denied.get(action, False) or (is_certain and by_organisation is not False)
    if not denied:
        return ok(f"{name} {success}")
    text = f"{name} is not allowed {', '.join(denied)}. Add that to its policy"
    if any(denied.values()):
        return failure(text)
    return warning(f"{text}, unless a condition or the resource's own policy allows it")
