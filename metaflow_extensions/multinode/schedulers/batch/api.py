"""A launcher's AWS calls, with retries that cannot start a second job and errors in plain words."""

import random
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    NoCredentialsError,
    NoRegionError,
    ParamValidationError,
    PartialCredentialsError,
    ProfileNotFound,
)
from botocore.parsers import ResponseParserError

from ... import internals
from ...gang.errors import GangError
from ..interface import Unavailable

Job = dict[str, Any]

QUEUED = ("SUBMITTED", "PENDING", "RUNNABLE")
ENDED = ("SUCCEEDED", "FAILED")
# Marks the jobs that we ended, as opposed to a person or Batch.
OUR_REASON = "metaflow-multinode: "
NO_JOB = "00000000-0000-0000-0000-000000000000"
SUBMIT_TRIES = 10
# How long a job whose submission got no reply may take to show up in ListJobs.
LOOKUP_PAUSES = (0.5, 1.0, 2.0)
DENIED_CODES = ("AccessDenied", "AccessDeniedException", "UnauthorizedOperation")
THROTTLED_CODES = ("TooManyRequestsException", "ThrottlingException", "Throttling", "RequestLimitExceeded")
STALE_CREDENTIALS_CODES = (
    *("ExpiredToken", "ExpiredTokenException", "UnrecognizedClientException"),
    *("InvalidClientTokenId", "InvalidAccessKeyId", "AuthFailure"),
)


class AccessDenied(GangError):
    def __init__(self, permission: str, aws_message: str = "") -> None:
        """One call can need several actions, as registering a definition needs iam:PassRole."""
        if named := re.search(r"not authorized to perform: (\S+:\w+)(.*?)(\. Encoded|\.?$)", aws_message):
            permission = named[1]
        refused = permission + (named[2] if named else "")
        super().__init__(f"AWS denied {refused}. Allow that action for the role or user that runs this")
        self.permission = permission


class Throttled(Unavailable):
    """The call took no effect."""


class StaleCredentials(Unavailable):
    """The user may renew them while a gang runs."""


@contextmanager
def aws_errors(permission: str) -> Iterator[None]:
    """Turn boto3's errors into one line. `permission` is the IAM action, such as "batch:SubmitJob"."""
    try:
        yield
    except NoRegionError:
        raise GangError("no AWS region is set. Set AWS_DEFAULT_REGION, or a region in your profile") from None
    except NoCredentialsError:
        raise GangError("no AWS credentials were found. Run `aws configure`, or set AWS_PROFILE") from None
    except (ProfileNotFound, PartialCredentialsError) as error:
        raise GangError(f"AWS cannot be used: {error}. Run `aws configure`, or correct AWS_PROFILE") from None
    except ResponseParserError:
        raise Unavailable(f"{permission} got a reply that is not AWS's. Check your proxy") from None
    except ParamValidationError as error:
        raise GangError(f"{permission} was given a bad value: {error}") from None
    except BotoCoreError as error:
        raise Unavailable(f"{permission} did not go through: {error}") from None
    except ClientError as error:
        details = error.response.get("Error", {})
        code, status = (
            details.get("Code"),
            error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0),
        )
        text = f"{permission} failed: {details.get('Message') or code}"
        if code in DENIED_CODES:
            raise AccessDenied(permission, details.get("Message") or "") from None
        if code in THROTTLED_CODES or status == 429:
            raise Throttled(text) from None
        if code in STALE_CREDENTIALS_CODES:
            raise StaleCredentials(f"{text.rstrip('.')}. Renew your AWS credentials") from None
        raise (Unavailable if status >= 500 else GangError)(text) from None


def connect(service: str, tries: int = 8) -> Any:
    with aws_errors(service):
        retries = {"mode": "standard", "total_max_attempts": tries}
        return internals.aws_client(service, retries=retries, connect_timeout=10, read_timeout=30)


def ask(client: Any, operation: str, key: str, **query: Any) -> Any:
    """One field of a call's reply, from all of its pages."""
    meta = client.meta
    with aws_errors(f"{meta.service_model.signing_name}:{meta.method_to_api_mapping[operation]}"):
        if client.can_paginate(operation):
            return [each for page in client.get_paginator(operation).paginate(**query) for each in page[key]]
        return getattr(client, operation)(**query)[key]


class BatchApi:
    def __init__(self) -> None:
        self.client = connect("batch")
        self.may_have_submitted_twice = False

    def register(self, definition: dict[str, Any]) -> str:
        """The ARN of the definition. Its name comes from its content, so one of that name will do."""
        query = {"jobDefinitionName": definition["jobDefinitionName"], "status": "ACTIVE"}
        for existing in ask(self.client, "describe_job_definitions", "jobDefinitions", **query):
            return str(existing["jobDefinitionArn"])
        return str(ask(self.client, "register_job_definition", "jobDefinitionArn", **definition))

    def submit(self, request: dict[str, Any]) -> str:
        """SubmitJob has no idempotency token, so after an unanswered call we look before we try again."""
        once = connect("batch", tries=1)
        for tries_left in reversed(range(SUBMIT_TRIES)):
            try:
                with aws_errors("batch:SubmitJob" + (" or batch:TagResource" if "tags" in request else "")):
                    return str(once.submit_job(**request)["jobId"])
            except Throttled:
                if not tries_left:
                    raise
                time.sleep(random.uniform(0.5, 1) * min(2 ** (SUBMIT_TRIES - tries_left) / 8, 20))
            except Unavailable:
                for pause in LOOKUP_PAUSES:
                    time.sleep(pause)
                    if found := self.find(request["jobQueue"], request["jobName"]):
                        return str(found[0]["jobId"])
                if not tries_left:
                    raise
                self.may_have_submitted_twice = True
        raise AssertionError("the last try returns or raises")

    def find(self, queue: str, name: str) -> list[Job]:
        """Jobs in any state, oldest first. A name that ends in * is a prefix."""
        filters = [{"name": "JOB_NAME", "values": [name]}]
        jobs = ask(self.client, "list_jobs", "jobSummaryList", jobQueue=queue, filters=filters)
        return sorted(jobs, key=lambda job: job.get("createdAt", 0))

    def describe(self, job_id: str) -> Job | None:
        """None when Batch does not know the job yet, which happens just after submitting."""
        return next(iter(ask(self.client, "describe_jobs", "jobs", jobs=[job_id])), None)

    def failed_nodes(self, job_id: str) -> tuple[int, ...]:
        """One call while all is well, however many nodes the job has."""
        nodes = ask(self.client, "list_jobs", "jobSummaryList", multiNodeJobId=job_id, jobStatus="FAILED")
        # AWS promises the filter for the jobs of a queue, and not for the nodes of a job.
        failed = tuple(int(n["jobId"].rpartition("#")[2]) for n in nodes if n.get("status") == "FAILED")
        # The main node's success stops the others, and the job's own status may follow later.
        if failed and (self.describe(f"{job_id}#0") or {}).get("status") == "SUCCEEDED":
            return ()
        return failed

    def terminate(self, job_id: str, reason: str) -> None:
        """Unlike CancelJob, this ends a job in every state."""
        with aws_errors("batch:TerminateJob"):
            self.client.terminate_job(jobId=job_id, reason=(OUR_REASON + reason)[:1000])


def why_unchecked(error: GangError) -> str:
    return f"AWS denied {error.permission}" if isinstance(error, AccessDenied) else str(error)
