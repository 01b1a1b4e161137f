"""Convert between ray_fair's graphs and the inputs and outputs of a PyG module."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from ray_fair.core.errors import RunError
from ray_fair.link.splits import add_reverse_edges
from ray_fair.nn.backend import Backend
from ray_fair.node.graph import Graph
from ray_fair.plugins.parameters import get_unevaluated_signature

if TYPE_CHECKING:
    from ray_fair.plugins.isolation import LoadedMethod


def tensors(graph: Graph, backend: Backend) -> tuple[Tensor, Tensor]:
    """Return copies of the features and the edges of `graph`, on the device of `backend`.

    Returns:
        PyG's `x`, dense with shape (nodes, features), and `edge_index` with shape (2, 2 * edges).
        Each edge appears in both directions, and there is no self-loop.
    """
    x = backend.to_tensor(graph.features).clone()
    return x, create_edge_index(add_reverse_edges(graph.edges), backend)


def create_edge_index(arcs: np.ndarray, backend: Backend) -> Tensor:
    """Convert rows of (target, source) to an `edge_index` that is sorted by target."""
    return backend.to_index_tensor(np.ascontiguousarray(arcs[np.lexsort(arcs.T[::-1])].T[::-1]))


def build_module(method: LoadedMethod, in_channels: int, out_channels: int) -> nn.Module:
    """Construct a user's module.

    Raises:
        RunError: If it is not a trainable module whose `forward` accepts two arguments.
    """
    module = method(in_channels=in_channels, out_channels=out_channels)
    method.check_type(module, nn.Module)
    try:
        get_unevaluated_signature(module.forward).bind(None, None)
    except TypeError as error:
        raise RunError(f"{method.name} is called as forward(x, edge_index): {error}.") from None
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise RunError(f"{method.name} has no parameter with requires_grad=True.")
    return module


def materialize_module(module: nn.Module, backend: Backend, x: Tensor, edge_index: Tensor) -> None:
    """Move `module` to the device and dtype of `backend`, and initialize its lazy parameters."""
    module.to(backend.device, backend.dtype)
    if any(map(nn.parameter.is_lazy, module.parameters())):
        with torch.no_grad():
            module.eval()(x, edge_index)


def check_output_shape(method: LoadedMethod, output: Any, *shape: int) -> Tensor:
    """Return `output`, or raise `RunError` if it is not a tensor with `shape`."""
    if not isinstance(output, Tensor) or output.shape != shape:
        is_tensor = isinstance(output, Tensor)
        actual = f"shape {tuple(output.shape)}" if is_tensor else type(output).__name__
        raise RunError(
            f"{method.name} returned {actual}. It must return one tensor of shape {shape}: a row "
            "for each node, and for a model a column for each class."
        )
    return output
