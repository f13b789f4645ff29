"""Metaflow's @kubernetes: its client, and the Job that it would make for an ordinary task."""

import inspect
from collections.abc import Mapping
from typing import Any

from .aws import CodePackage
from .commands import command_state


def kubernetes_client() -> Any:
    """An ApiClient for the cluster that Metaflow would use."""
    from metaflow.plugins.kubernetes.kubernetes_client import KubernetesClient

    return KubernetesClient().get().ApiClient()


def stock_kubernetes_job(
    attributes: Mapping[str, Any], package: CodePackage, task_path: str, attempt: int, **more: Any
) -> dict[str, Any]:
    """As JSON. `attributes` are those of @kubernetes, and `more` has the user and the environment."""
    from kubernetes import client
    from metaflow.plugins.kubernetes import kubernetes as stock
    from metaflow.plugins.kubernetes.kubernetes_job import KubernetesJob

    class WithNoCluster:
        def job(self, **fields: Any) -> Any:
            return KubernetesJob(self, **fields)

        def get(self) -> Any:
            return client

    state, (run_id, step_name, task_id) = command_state(), task_path.split("/")
    create = stock.Kubernetes(state.flow_datastore, state.metadata, state.environment).create_job_object
    given = {
        name: value for name, value in attributes.items() if name in inspect.signature(create).parameters
    }
    secrets = given["secrets"] or []
    # Metaflow hands image_pull_secrets to the client in a way that its release 37 refuses.
    given |= {"secrets": [secrets] if isinstance(secrets, str) else secrets, "image_pull_secrets": None}
    connecting, stock.KubernetesClient = stock.KubernetesClient, WithNoCluster
    try:
        job = create(
            *(state.flow.name, run_id, step_name, task_id, str(attempt)),
            code_package_metadata=package.metadata,
            code_package_sha=package.sha,
            code_package_url=package.url,
            code_package_ds="s3",
            step_cli="true",
            docker_image=attributes["image"],
            docker_image_pull_policy=attributes["image_pull_policy"],
            **given | more,
        )
    finally:
        stock.KubernetesClient = connecting
    manifest: dict[str, Any] = client.ApiClient().sanitize_for_serialization(job.create()._job)
    pull_secrets = [{"name": name} for name in attributes["image_pull_secrets"] or ()]
    manifest["spec"]["template"]["spec"]["imagePullSecrets"] = pull_secrets
    return manifest
