"""Read the worker nodes that the autoscaler may add, which Ray's API does not give a driver."""

import os
from pathlib import Path

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from ray_fair.core.errors import InputError
from ray_fair.core.yaml_loader import parse_yaml, read_yaml
from ray_fair.engine.ray.allocation import NodeResources

_NODE_TYPES_VARIABLE = "RAY_FAIR_NODE_TYPES"
_LAUNCHER_CONFIG_NAME = "ray_bootstrap_config.yaml"
"""`ray up` writes this file, with all defaults resolved, to the head's home directory."""
_MAX_NODES_PER_TYPE = 1024


class _NodeType(BaseModel):
    resources: dict[str, float]
    max_workers: int = Field(ge=0)


def read_scalable_nodes() -> list[NodeResources]:
    """Return the resources of each worker node at the autoscaler's maximum size.

    The list is empty if there is no autoscaler.

    Raises:
        InputError: If RAY_FAIR_NODE_TYPES or the launcher's configuration is malformed.
    """
    config_path = Path.home() / _LAUNCHER_CONFIG_NAME
    if text := os.environ.get(_NODE_TYPES_VARIABLE):
        source, content = _NODE_TYPES_VARIABLE, parse_yaml(text, _NODE_TYPES_VARIABLE)
    elif config_path.is_file():
        source, content = str(config_path), read_yaml(config_path).get("available_node_types", {})
    else:
        return []
    try:
        node_types = TypeAdapter(dict[str, _NodeType]).validate_python(content).values()
    except ValidationError:
        raise InputError(
            f"{source} must give `resources` and `max_workers` for each node type, as in "
            "{gpu: {resources: {CPU: 8, GPU: 1}, max_workers: 4}}."
        ) from None
    return [
        node_type.resources
        for node_type in node_types
        # The launcher's on-premise provider declares no resources, and all its nodes are live.
        if node_type.resources
        for _ in range(min(node_type.max_workers, _MAX_NODES_PER_TYPE))
    ]
