"""IAM's SimulatePrincipalPolicy, which moto lacks, for a role's inline and attached policies."""

import json
from fnmatch import fnmatchcase
from typing import Any

from moto.core.responses import ActionResult

from .records import Json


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
