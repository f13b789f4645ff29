"""AWS on one machine: moto, and a Batch that runs each container as a process."""

from . import account
from .faults import Faults
from .records import Call, Execution, Job, Node, SandboxError
from .sandbox import Sandbox

__all__ = ["Call", "Execution", "Faults", "Job", "Node", "Sandbox", "SandboxError", "account"]
