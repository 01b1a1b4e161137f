"""The public types for user-defined methods. See docs/own-methods.md."""

from ray_fair.core.errors import RunError
from ray_fair.nn.backend import Backend
from ray_fair.node.batch import LabelledNodes, TrainingBatch
from ray_fair.node.defenses.protection import Protection
from ray_fair.node.fit import Diverged, Fit
from ray_fair.node.graph import Edit, Graph
from ray_fair.node.model import NodeModel
from ray_fair.node.task import Task
from ray_fair.plugins.network import Network
from ray_fair.plugins.tensors import tensors

__all__ = [
    "Backend",
    "Diverged",
    "Edit",
    "Fit",
    "Graph",
    "LabelledNodes",
    "Network",
    "NodeModel",
    "Protection",
    "RunError",
    "Task",
    "TrainingBatch",
    "tensors",
]
