"""Stacking of several runs' modules into one, so that each kernel launch processes all runs.

A module is constructed for one run. `stack_modules` then gives every parameter and buffer a leading
run axis, and `forward` takes and returns tensors of shape (runs, nodes, channels).
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from ray_fair.nn.random import RunGenerators


class BatchedModule(nn.Module):
    """A module whose own parameters and buffers have a leading run axis after `stack_modules`."""

    generators: RunGenerators
    """Set by `stack_modules`. A forward pass must draw all its random numbers from `generators`."""


def make_hyperparameter(value: float) -> Tensor:
    """Return a buffer, stacked to shape (runs,), for a `value` that may differ between runs."""
    return nn.Buffer(torch.tensor(value, dtype=torch.float64), persistent=False)


def stack_modules[Module: nn.Module](
    modules: Sequence[Module], generators: RunGenerators
) -> Module:
    """Return one module with the stacked parameters and buffers of `modules`.

    Args:
        modules: One module per run. Attributes that are not tensors are copied from `modules[0]`.
        generators: The runs' random generators. Their backend sets the result's device and dtype.

    Raises:
        ValueError: The modules differ in a scalar attribute, or there are several and they have a
            parameter outside a `BatchedModule`. In a single module, that parameter keeps its shape.
    """
    replacements: dict[int, Tensor] = {}
    for layers in zip(*(module.modules() for module in modules), strict=True):
        attributes = [_get_scalar_attributes(layer) for layer in layers]
        if any(run_attributes != attributes[0] for run_attributes in attributes):
            raise ValueError(
                f"The runs of a batch differ in an attribute of {type(layers[0]).__name__}: "
                f"{attributes}. Store it with make_hyperparameter."
            )
        for tensors in zip(*map(_iterate_own_tensors, layers), strict=True):
            if isinstance(layers[0], BatchedModule):
                replacements[id(tensors[0])] = _wrap_replacement_tensor(
                    tensors[0], torch.stack(tensors)
                )
            elif len(modules) > 1:
                raise ValueError(
                    f"{type(layers[0]).__name__} is not a BatchedModule, so its parameters cannot "
                    f"be stacked for {len(modules)} runs."
                )
    stacked = deepcopy(modules[0], replacements)
    for layer in stacked.modules():
        if isinstance(layer, BatchedModule):
            layer.generators = generators
    return stacked.to(generators.backend.device, generators.backend.dtype)


def select_run[Module: nn.Module](stacked: Module, index: int) -> Module:
    """Return run `index` of `stacked` as a batch of one in evaluation mode, sharing its storage."""
    replacements = {
        id(tensor): _wrap_replacement_tensor(tensor, tensor[index : index + 1])
        for layer in stacked.modules()
        if isinstance(layer, BatchedModule)
        for tensor in _iterate_own_tensors(layer)
    }
    return deepcopy(stacked, replacements).eval()


def _iterate_own_tensors(layer: nn.Module) -> Iterator[Tensor]:
    yield from layer.parameters(recurse=False)
    yield from layer.buffers(recurse=False)


def _get_scalar_attributes(layer: nn.Module) -> dict[str, object]:
    return {
        name: value for name, value in vars(layer).items() if isinstance(value, int | float | str)
    }


def _wrap_replacement_tensor(original: Tensor, values: Tensor) -> Tensor:
    if isinstance(original, nn.Parameter):
        return nn.Parameter(values.detach(), original.requires_grad)
    return values
