"""Reads a pod's status: what it waits for, and how it ended."""

from ...gang.failure import Failure, describe_exit
from ...gang.plain import Json
from ...tasks.node_runner import LEFT_ITS_TASK

INDEX = "batch.kubernetes.io/job-completion-index"
IP_VARIABLE = "METAFLOW_MULTINODE_POD_IP"
PLACED = "placed"  # the record by which the launcher says that enough pods run
ON_ITS_WAY = ("ContainerCreating", "PodInitializing")


class Pod:
    def __init__(self, described: Json) -> None:
        self.described, metadata = described, described["metadata"]
        self._status: Json = described["status"]
        self.name: str = metadata["name"]
        self.uid: str = metadata["uid"]
        self.job: str = metadata["labels"]["job-name"]
        self.index = int(metadata["annotations"][INDEX])
        containers = self._status.get("containerStatuses", ())
        # Of our container. A cluster may add others, which can keep the pod's phase at Running for ever.
        self._state: Json = next((each["state"] for each in containers if each["name"] == "node"), {})
        self._exit_code: int | None = self._state.get("terminated", {}).get("exitCode")
        is_over = self._status["phase"] in ("Succeeded", "Failed")
        others_run = any("terminated" not in each["state"] for each in containers)
        self.is_kept_by_sidecar = self._exit_code is not None and others_run and not is_over
        self.has_ended = is_over or self.is_kept_by_sidecar
        self.has_succeeded = self.has_ended and self._exit_code == 0
        self.is_running = self._status["phase"] == "Running" and not self.has_ended
        self.is_scheduled = self._condition("PodScheduled").get("status") == "True"

    @property
    def is_cut_off(self) -> bool:
        """The cluster marks a silent node's pods as not ready, and leaves the rest of their status."""
        ready = self._condition("Ready")
        is_unready = ready.get("status") == "False" and ready.get("reason") != "ReadinessGatesNotReady"
        return self.is_running and is_unready and self._condition("ContainersReady").get("status") == "True"

    @property
    def is_taken_away(self) -> bool:
        """By an eviction, a preemption, a deletion or the loss of its node, and so by no fault of its own."""
        is_disrupted = self._condition("DisruptionTarget").get("status") == "True"
        return is_disrupted or self.is_cut_off or "deletionTimestamp" in self.described["metadata"]

    @property
    def has_crashed(self) -> bool:
        """By itself, so that its successor would too."""
        is_excused = self.has_succeeded or self.is_taken_away or self._exit_code == LEFT_ITS_TASK
        return self.has_ended and not is_excused

    @property
    def obstacle(self) -> str | None:
        """What keeps it from starting, other than the time that it takes."""
        if not self.is_scheduled:
            return str(self._condition("PodScheduled").get("message", "it is not yet scheduled"))
        waiting = self._state.get("waiting", {})
        if waiting.get("reason", ON_ITS_WAY[0]) in ON_ITS_WAY:
            return None
        return f"{waiting['reason']}: {waiting.get('message', '')}"

    def end(self) -> Failure:
        """Of a pod that has failed or is gone. Its status has the last lines of its log."""
        ended, details = self._state.get("terminated", {}), ""
        if self.is_cut_off:
            how = "was lost with its Kubernetes node"
        elif disruption := self._condition("DisruptionTarget"):
            how = f"was evicted ({disruption['reason']}: {disruption.get('message', '')})"
        elif self.is_taken_away or not self.has_ended:
            how = "was evicted or deleted"
        elif ended.get("reason") == "OOMKilled":
            how = "was killed for running out of memory (OOMKilled). Raise @kubernetes(memory=...)"
        elif reason := self._status.get("reason"):
            how = f"was ended by its kubelet ({reason}: {self._status.get('message', '')})"
        else:
            how = describe_exit(ended.get("exitCode", 1))
            details = f"The end of its log:\n{ended['message']}" if ended.get("message") else ""
        host = self.described["spec"].get("nodeName")
        return Failure(
            "lost",
            f"its pod {self.name} {how}",
            details,
            node=self.index,
            host=host,
            status=ended.get("exitCode"),
        )

    def _condition(self, kind: str) -> Json:
        return next((each for each in self._status.get("conditions", ()) if each["type"] == kind), {})
