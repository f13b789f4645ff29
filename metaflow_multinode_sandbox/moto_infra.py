"""Repairs that let moto hold the project's Terraform stack, and read it back unchanged.

Each repair names the failure that stock moto shows without it.
"""

import functools
import json
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any
from weakref import WeakKeyDictionary
from xml.etree import ElementTree

from moto.batch.models import BatchBackend, JobQueue
from moto.batch.responses import BatchResponse
from moto.core.exceptions import JsonRESTError
from moto.core.responses import ActionResult, EmptyResult
from moto.ec2.exceptions import EC2ClientError
from moto.ec2.models.launch_templates import LaunchTemplate
from moto.ec2.models.security_groups import SecurityGroupRule
from moto.ec2.responses import EC2Response
from moto.ecr.responses import ECRResponse
from moto.ecs.responses import EC2ContainerServiceResponse
from moto.iam.aws_managed_policies import aws_managed_policies_data
from moto.iam.models import AWSManagedPolicy, IAMBackend
from moto.iam.responses import IamResponse
from moto.moto_api._internal import mock_random
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, MotoRequestHandler
from moto.s3.responses import S3Response

from .records import Json

Method = Callable[..., Any]

_BATCH_SERVICE = "batch.amazonaws.com"

# Fields that moto's models have no place for. They go when their model does.
_extra_fields: WeakKeyDictionary[object, Json] = WeakKeyDictionary()


@functools.cache
def install() -> None:
    """Patch moto in this process. Further calls do nothing."""
    for action in (
        *(create_placement_group, describe_placement_groups, delete_placement_group),
        *(create_capacity_reservation, describe_capacity_reservations),
    ):
        setattr(EC2Response, action.__name__, action)
    for action in (
        create_pull_through_cache_rule,
        describe_pull_through_cache_rules,
        delete_pull_through_cache_rule,
    ):
        setattr(ECRResponse, action.__name__, action)
    for action in (list_service_deployments, describe_service_deployments):
        setattr(EC2ContainerServiceResponse, action.__name__, action)
    setattr(IamResponse, simulate_principal_policy.__name__, simulate_principal_policy)
    SecurityGroupRule.description = property(_rule_description)  # type: ignore[assignment,method-assign]
    wrap(LaunchTemplate, "create_version", _drop_template_tags)
    wrap(BatchResponse, "create_job_queue", _store_queue_time_limits)
    wrap(BatchResponse, "update_job_queue", _store_queue_time_limits)
    wrap(JobQueue, "describe", _describe_queue)
    wrap(BatchBackend, "create_compute_environment", _use_service_linked_role)
    wrap(BatchBackend, "_validate_compute_resources", _accept_template_groups)
    wrap(BatchResponse, "update_compute_environment", _store_environment_update)
    wrap(BatchBackend, "describe_compute_environments", _describe_environments)
    wrap(IAMBackend, "attach_role_policy", _load_managed_policy)
    wrap(S3Response, "_bucket_response_put", _tag_new_bucket)
    # Terraform's HTTP client may hang up between a reply's headers and its body. It then repeats the call,
    # and fails because the thing exists. A buffer sends both at once.
    MotoRequestHandler.wbufsize = -1
    wrap(MotoRequestHandler, "handle_expect_100", _flush_continue)
    # For each request it lists moto's own folder and tries every service's pattern, which outweighs the call.
    find_backend = functools.cache(DomainDispatcherApplication.get_backend_for_host)
    wrap(DomainDispatcherApplication, "get_backend_for_host", lambda _, *args: find_backend(*args))


def wrap(owner: type, name: str, repair: Method) -> None:
    """Send calls of a method through `repair`, which gets the stock method as its first argument."""
    stock = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(lambda *args, **kwargs: repair(stock, *args, **kwargs)))


def launch_template_data(ec2: Any, resources: Json) -> Json:
    """Of the template that a compute environment's resources name, or {}."""
    if not (reference := resources.get("launchTemplate")):
        return {}
    if "launchTemplateId" in reference:
        template = ec2.get_launch_template(reference["launchTemplateId"])
    else:
        template = ec2.get_launch_template_by_name(reference["launchTemplateName"])
    return dict(template.get_version(reference.get("version", "$Default")).data)


def _extra(model: object) -> Json:
    return _extra_fields.setdefault(model, {})


def _table(backend: Any, error: Any, code: str, message: str) -> dict[str, Json]:
    """Of things that moto has no model for. On a backend, they belong to one account and region."""

    class Table(dict[str, Json]):
        def __missing__(self, name: str) -> Json:
            raise error(code, message.format(name))

    table: dict[str, Json] = vars(backend).setdefault(code, Table())
    return table


def _flush_continue(stock: Method, handler: MotoRequestHandler) -> Any:
    """An upload waits for "100 Continue", which would stay in the buffer."""
    proceeds = stock(handler)
    handler.wfile.flush()
    return proceeds


# EC2. Stock moto answers every placement group call with HTTP 500.


def _placement_groups(request: Any) -> dict[str, Json]:
    message = "The placement group '{}' is unknown."
    return _table(request.ec2_backend, EC2ClientError, "InvalidPlacementGroup.Unknown", message)


def create_placement_group(request: Any) -> ActionResult:
    name = request._get_param("GroupName")
    groups = _placement_groups(request)
    if name in groups:
        raise EC2ClientError(
            "InvalidPlacementGroup.Duplicate", f"The placement group '{name}' already exists."
        )
    scope = f"{request.partition}:ec2:{request.region}:{request.current_account}"
    specifications = request._get_param("TagSpecifications", [])
    groups[name] = {
        "GroupArn": f"arn:{scope}:placement-group/{name}",
        "GroupId": f"pg-{mock_random.get_random_hex(17)}",
        "GroupName": name,
        "State": "available",
        "Strategy": request._get_param("Strategy"),
        "Tags": [tag for specification in specifications for tag in specification["Tags"]],
    }
    return ActionResult({"PlacementGroup": groups[name]})


def describe_placement_groups(request: Any) -> ActionResult:
    wanted = request._get_param("GroupNames") or _placement_groups(request)
    return ActionResult({"PlacementGroups": [_placement_groups(request)[name] for name in wanted]})


def delete_placement_group(request: Any) -> ActionResult:
    group = _placement_groups(request)[request._get_param("GroupName")]
    del _placement_groups(request)[group["GroupName"]]
    return EmptyResult()


def _reservations(request: Any) -> dict[str, Json]:
    """Stock moto has no capacity reservations."""
    message = "The capacity reservation ID '{}' was not found"
    return _table(request.ec2_backend, EC2ClientError, "InvalidCapacityReservationId.NotFound", message)


def create_capacity_reservation(request: Any) -> ActionResult:
    identifier = f"cr-{mock_random.get_random_hex(17)}"
    given = {name: request._get_param(name) for name in ("InstanceType", "EndDate", "EndDateType")}
    _reservations(request)[identifier] = given | {"CapacityReservationId": identifier, "State": "active"}
    return ActionResult({"CapacityReservation": _reservations(request)[identifier]})


def describe_capacity_reservations(request: Any) -> ActionResult:
    known = _reservations(request)
    wanted = request._get_param("CapacityReservationIds") or known
    return ActionResult({"CapacityReservations": [known[identifier] for identifier in wanted]})


def _rule_description(rule: SecurityGroupRule) -> str | None:
    """moto shows the description of a rule for addresses, but not of one that names a group."""
    return rule.ip_range.get("Description") or rule.source_group.get("Description")


def _drop_template_tags(stock: Method, template: Any, data: Json, description: str) -> Any:
    """moto lists a template's own tags among those for its instances, which Terraform sees as drift."""
    if specifications := data.get("TagSpecifications"):
        kept = [entry for entry in specifications if entry["ResourceType"] != "launch-template"]
        data = {**data, "TagSpecifications": kept}
    return stock(template, data, description)


# ECR. Stock moto has no pull-through cache rules.


def _cache_rules(request: Any) -> dict[str, Json]:
    message = "No rule has the prefix '{}'."
    return _table(request.ecr_backend, JsonRESTError, "PullThroughCacheRuleNotFoundException", message)


def create_pull_through_cache_rule(request: Any) -> ActionResult:
    rule = {**json.loads(request.body), "registryId": request.current_account}
    _cache_rules(request)[rule["ecrRepositoryPrefix"]] = rule
    return ActionResult(rule)


def describe_pull_through_cache_rules(request: Any) -> ActionResult:
    wanted = request._get_param("ecrRepositoryPrefixes") or _cache_rules(request)
    return ActionResult({"pullThroughCacheRules": [_cache_rules(request)[prefix] for prefix in wanted]})


def delete_pull_through_cache_rule(request: Any) -> ActionResult:
    rule = _cache_rules(request)[request._get_param("ecrRepositoryPrefix")]
    return ActionResult(_cache_rules(request).pop(rule["ecrRepositoryPrefix"]))


# ECS. Stock moto lacks the two calls by which Terraform waits for a service. Here it is up at once.


def list_service_deployments(request: Any) -> ActionResult:
    names = [request._get_param("service")]
    (service,), _ = request.ecs_backend.describe_services(request._get_param("cluster"), names)
    arn = f"{service.arn}/{service.deployments[0]['id'].removeprefix('ecs-svc/')}"
    deployment = {
        "serviceDeploymentArn": arn.replace(":service/", ":service-deployment/"),
        "targetServiceRevisionArn": arn.replace(":service/", ":service-revision/"),
    }
    return ActionResult({"serviceDeployments": [deployment]})


def describe_service_deployments(request: Any) -> ActionResult:
    arns = request._get_param("serviceDeploymentArns")
    return ActionResult(
        {"serviceDeployments": [{"serviceDeploymentArn": arn, "status": "SUCCESSFUL"} for arn in arns]}
    )


# Batch


def _store_queue_time_limits(stock: Method, request: Any) -> Any:
    """moto forgets a queue's time limits."""
    reply = stock(request)
    actions = request._get_param("jobStateTimeLimitActions")
    if actions is not None:
        queue = request.batch_backend.get_job_queue(json.loads(reply)["jobQueueArn"])
        _extra(queue)["jobStateTimeLimitActions"] = actions
    return reply


def _describe_queue(stock: Method, queue: JobQueue) -> Json:
    return {**stock(queue), **_extra(queue)}


def _use_service_linked_role(stock: Method, backend: BatchBackend, *args: Any, **fields: Any) -> Any:
    """moto demands a service role, where AWS makes and uses its service-linked one."""
    if not args and not fields.get("service_role"):
        iam = backend.iam_backend
        role = next((role for role in list(iam.roles.values()) if _BATCH_SERVICE in role.arn), None)
        fields["service_role"] = (role or iam.create_service_linked_role(_BATCH_SERVICE, "", "")).arn
    return stock(backend, *args, **fields)


def _accept_template_groups(stock: Method, backend: BatchBackend, resources: Json) -> None:
    """moto demands security groups on an environment, but with EFA they are in its launch template."""
    if resources.get("launchTemplate") and not resources.get("securityGroupIds"):
        data = launch_template_data(backend.ec2_backend, resources)
        on_interfaces = [
            group for nic in data.get("NetworkInterfaces", []) for group in nic.get("Groups", [])
        ]
        resources = {**resources, "securityGroupIds": on_interfaces or data.get("SecurityGroupIds", [])}
    stock(backend, resources)


def _store_environment_update(stock: Method, request: Any) -> Any:
    """moto acknowledges new compute resources and update policies, then keeps the old ones."""
    reply = stock(request)
    environment = request.batch_backend.get_compute_environment(json.loads(reply)["computeEnvironmentArn"])
    if changes := request._get_param("computeResources"):
        environment.compute_resources = {**environment.compute_resources, **changes}
    if policy := request._get_param("updatePolicy"):
        _extra(environment)["updatePolicy"] = policy
    return reply


def _describe_environments(stock: Method, backend: BatchBackend, *args: Any, **kwargs: Any) -> list[Json]:
    return [
        {**entry, **_extra(backend.get_compute_environment(entry["computeEnvironmentArn"]) or backend)}
        for entry in stock(backend, *args, **kwargs)
    ]


# IAM


def _load_managed_policy(stock: Method, iam: IAMBackend, policy_arn: str, role_name: str) -> None:
    """moto knows AWS's managed policies only when a variable makes it load all of them at start."""
    if ":aws:policy/" in policy_arn and policy_arn not in iam.managed_policies:
        name = policy_arn.rpartition("/")[2]
        if data := json.loads(aws_managed_policies_data).get(name):
            policy = AWSManagedPolicy.from_data(name, iam.account_id, iam.region_name, data)
            iam.managed_policies[policy.arn] = policy
    stock(iam, policy_arn, role_name)


# S3


def _tag_new_bucket(stock: Method, handler: Any, request: Any, bucket: str, query: Json) -> Any:
    """moto drops the tags that come with CreateBucket, the one PUT on a bucket that has no query."""
    reply = stock(handler, request, bucket, query)
    if handler.body and not query:
        tags = ElementTree.fromstring(handler.body).iterfind("{*}Tags/{*}Tag")
        if values := {tag.findtext("{*}Key"): tag.findtext("{*}Value") for tag in tags}:
            handler.backend.put_bucket_tagging(bucket, values)
    return reply


# IAM's SimulatePrincipalPolicy, which moto lacks, for a role's inline and attached policies.


def simulate_principal_policy(request: Any) -> ActionResult:
    statements = _statements(request.backend.get_role_by_arn(request._get_param("PolicySourceArn")))
    results = [
        _evaluate(statements, action, resource)
        for action in request._get_param("ActionNames")
        for resource in request._get_param("ResourceArns") or ["*"]
    ]
    return ActionResult({"EvaluationResults": results, "IsTruncated": False})


def _statements(role: Any) -> list[Json]:
    attached = [v.document for p in role.managed_policies.values() for v in p.versions if v.is_default]
    documents = [json.loads(text) for text in (*role.policies.values(), *attached)]
    return [statement for document in documents for statement in _as_list(document["Statement"])]


def _evaluate(statements: list[Json], action: str, resource: str) -> Json:
    """No context is taken, so a statement with a condition decides nothing and reports its keys."""
    matching = [s for s in statements if _covers(s, "Action", action) and _covers(s, "Resource", resource)]
    effects = {statement["Effect"] for statement in matching if not statement.get("Condition")}
    keys = {key for s in matching for test in s.get("Condition", {}).values() for key in test}
    return {
        "EvalActionName": action,
        "EvalResourceName": resource,
        "EvalDecision": "explicitDeny" if "Deny" in effects else "allowed" if effects else "implicitDeny",
        "MissingContextValues": sorted(keys),
    }


def _covers(statement: Json, element: str, value: str) -> bool:
    fold = str.lower if element == "Action" else str
    patterns = _as_list(statement.get(element) or statement[f"Not{element}"])
    return any(fnmatchcase(fold(value), fold(pattern)) for pattern in patterns) == (element in statement)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
