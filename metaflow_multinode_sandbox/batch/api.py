"""Batch's operations on jobs and job definitions."""

from collections.abc import Callable

from ..faults import FaultTable
from ..records import Json
from ..wire import AwsRequest
from . import capacity, rules, submission, views
from .definitions import Definitions
from .job import ENDED, WAITING, BatchJob
from .rules import refusal, require
from .scheduler import Scheduler

_STATUSES = (*WAITING, "STARTING", "RUNNING", *ENDED)


class BatchApi:
    def __init__(self, scheduler: Scheduler, faults: FaultTable) -> None:
        self.definitions = Definitions()
        self._scheduler = scheduler
        self._faults = faults
        self._operations: dict[str, Callable[[str, Json], Json | None]] = {
            "RegisterJobDefinition": self.definitions.register,
            "DeregisterJobDefinition": self._deregister_job_definition,
            "DescribeJobDefinitions": self._describe_job_definitions,
            "SubmitJob": self._submit_job,
            "DescribeJobs": self._describe_jobs,
            "ListJobs": self._list_jobs,
            "TerminateJob": lambda region, request: self._stop_job(region, request, cancel=False),
            "CancelJob": lambda region, request: self._stop_job(region, request, cancel=True),
            "TagResource": self._tag_resource,
            "UntagResource": self._untag_resource,
            "ListTagsForResource": self._list_tags,
        }

    def handle(self, aws: AwsRequest) -> Json | None:
        """The reply, or None for a request that is moto's to answer."""
        if aws.action not in self._operations:
            return None
        with self._scheduler.changed:
            try:
                return self._operations[aws.action](aws.region, aws.parameters)
            except KeyError as missing:
                raise refusal(f"{missing.args[0]} is required.") from missing

    def _deregister_job_definition(self, region: str, request: Json) -> Json:
        reference = request["jobDefinition"]
        require(reference.rpartition(":")[2].isdigit(), f"Job definition {reference} needs a revision.")
        for definition in self.definitions.matching(region, reference):
            definition["status"] = "INACTIVE"
        return {}

    def _describe_job_definitions(self, region: str, request: Json) -> Json:
        references = request.get("jobDefinitions") or [request.get("jobDefinitionName")]
        found = [each for reference in references for each in self.definitions.matching(region, reference)]
        found = [each for each in reversed(found) if request.get("status") in (None, each["status"])]
        return self._page("jobDefinitions", found, request)

    def _submit_job(self, region: str, request: Json) -> Json:
        job = submission.accept(region, request, self.definitions)
        self._scheduler.submit(job)
        return {"jobArn": job.arn, "jobName": job.name, "jobId": job.id}

    def _describe_jobs(self, region: str, request: Json) -> Json:
        require(1 <= len(request["jobs"]) <= 100, "Between 1 and 100 jobs can be described at once.")
        found = []
        for reference in request["jobs"]:
            job_id, is_node, index = reference.partition("#")
            job = self._find(region, job_id)
            if job and not is_node:
                found.append(views.describe_job(job))
            elif job and job.multinode and index.isdigit() and int(index) < len(job.nodes):
                found.append(views.describe_node(job, int(index)))
        return {"jobs": found}

    def _list_jobs(self, region: str, request: Json) -> Json:
        selectors = {"jobQueue", "multiNodeJobId", "arrayJobId"} & set(request)
        require(len(selectors) == 1, "Exactly one of jobQueue, arrayJobId and multiNodeJobId is required.")
        status, filters = request.get("jobStatus", "RUNNING"), request.get("filters", [])
        require(status in _STATUSES, f"Invalid job status {status}.")
        require(len(filters) <= 1, "Only one filter can be used at a time.")
        if "jobQueue" in request:
            arn = capacity.find_queue(region, request["jobQueue"])["jobQueueArn"]
            jobs = [job for job in self._scheduler.jobs.values() if job.queue["jobQueueArn"] == arn]
            found = [views.describe_job(job) for job in reversed(jobs)]
        else:
            job = self._find(region, request.get("multiNodeJobId", ""))
            found = (
                [views.describe_node(job, node.index) for node in job.nodes] if job and job.multinode else []
            )
            filters = []
        # With a filter, the status is ignored.
        found = [
            each for each in found if (_passes(filters[0], each) if filters else each["status"] == status)
        ]
        return self._page("jobSummaryList", [views.summarise(each) for each in found], request)

    def _stop_job(self, region: str, request: Json, cancel: bool) -> Json:
        require(len(request["reason"]) <= 1024, "The reason must be at most 1024 characters.")
        if job := self._find(region, request["jobId"]):
            self._scheduler.stop(job, request["reason"], cancel=cancel)
        return {}

    def _tag_resource(self, region: str, request: Json) -> Json | None:
        if (tags := self._tags(region, request)) is None:
            return None
        rules.check_tags(tags | request["tags"])
        tags.update(request["tags"])
        return {}

    def _untag_resource(self, region: str, request: Json) -> Json | None:
        if (tags := self._tags(region, request)) is None:
            return None
        for key in request["tagKeys"]:
            tags.pop(key, None)
        return {}

    def _list_tags(self, region: str, request: Json) -> Json | None:
        tags = self._tags(region, request)
        return None if tags is None else {"tags": dict(tags)}

    def _tags(self, region: str, request: Json) -> dict[str, str] | None:
        arn = request["resourceArn"]
        require(arn.startswith("arn:"), f"{arn} is not an ARN.")
        if ":job-definition/" in arn:
            tags: dict[str, str] = self.definitions.active(region, arn)["tags"]
            return tags
        if job := self._find(region, arn):
            return job.tags
        require(":job/" not in arn, f"Job {arn} not found.")
        return None

    def _find(self, region: str, reference: str) -> BatchJob | None:
        job = self._scheduler.jobs.get(reference.rpartition(":job/")[2])
        return job if job and job.region == region else None

    def _page(self, field: str, entries: list[Json], request: Json) -> Json:
        token = request.get("nextToken", "0")
        require(token.isdigit(), "The nextToken is not valid.")
        size = min(request.get("maxResults") or 100, int(self._faults.value("page_size", 100)))
        end = int(token) + size
        return {field: entries[int(token) : end]} | ({"nextToken": str(end)} if end < len(entries) else {})


def _passes(job_filter: Json, job: Json) -> bool:
    name, values = job_filter["name"], job_filter["values"]
    if name == "JOB_NAME":
        return any(rules.matches(job["jobName"].lower(), value.lower()) for value in values)
    if name == "JOB_DEFINITION":
        arn = job["jobDefinition"]
        short = arn.rpartition("/")[2].partition(":")[0]
        return any(value == arn or rules.matches(short, value) for value in values)
    if name == "BEFORE_CREATED_AT":
        return bool(job["createdAt"] < int(values[0]))
    if name == "AFTER_CREATED_AT":
        return bool(job["createdAt"] > int(values[0]))
    raise refusal(f"Filter {name} is not valid.")
