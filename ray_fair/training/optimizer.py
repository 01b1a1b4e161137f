"""Adam for parameters with a leading run axis, with a learning rate and weight decay per run."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam


class OptimizerSettings(NamedTuple):
    lr: float
    weight_decay: float = 0.0


class _Segment(NamedTuple):
    """A slice of one parameter, with its Adam state, over adjacent runs with equal settings."""

    settings: OptimizerSettings
    runs: slice | None
    """The slice of the run axis, or None for all runs."""
    values: Tensor
    first_moment: Tensor
    second_moment: Tensor
    step_count: Tensor


class BatchedAdam:
    """torch's fused Adam with per-run settings, and a separate step count for each parameter.

    Args:
        parameters: Tensors with a leading run axis. With a single run, any tensors.
        settings: The learning rate and weight decay of each run.
        decayed: The parameters that weight decay applies to. By default, all.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        settings: Sequence[OptimizerSettings],
        decayed: Collection[Tensor] | None = None,
    ) -> None:
        decayed_ids = None if decayed is None else set(map(id, decayed))
        undecayed_settings = [OptimizerSettings(run_settings.lr) for run_settings in settings]
        self._segments = {
            parameter: _create_segments(
                parameter.detach(),
                settings
                if decayed_ids is None or id(parameter) in decayed_ids
                else undecayed_settings,
            )
            for parameter in parameters
        }

    def get_state(self) -> list[Tensor]:
        """Return the moments and step counts, which can be restored in place."""
        return [
            tensor
            for segments in self._segments.values()
            for segment in segments
            for tensor in (segment.first_moment, segment.second_moment, segment.step_count)
        ]

    def step(self, parameters: Iterable[Tensor]) -> None:
        """Update those of `parameters` that have a gradient, and set their gradients to None."""
        groups = defaultdict(list)
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                for settings, runs, values, *state in self._segments[parameter]:
                    segment_gradient = gradient if runs is None else gradient[runs]
                    groups[settings].append((values, segment_gradient, *state))
                parameter.grad = None
        for settings, segment_tensors in groups.items():
            tensors, gradients, first_moments, second_moments, step_counts = map(
                list, zip(*segment_tensors, strict=True)
            )
            adam(
                tensors,
                gradients,
                first_moments,
                second_moments,
                [],
                step_counts,
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=settings.lr,
                weight_decay=settings.weight_decay,
                eps=1e-8,
                maximize=False,
            )


def _create_segments(parameter: Tensor, settings: Sequence[OptimizerSettings]) -> list[_Segment]:
    segments, start = [], 0
    for shared_settings, equal_settings in groupby(settings):
        stop = start + len(list(equal_settings))
        runs = None if stop - start == len(settings) else slice(start, stop)
        values = parameter if runs is None else parameter[runs]
        moments = torch.zeros_like(values), torch.zeros_like(values)
        step_count = torch.zeros((), dtype=torch.float32, device=values.device)
        segments.append(_Segment(shared_settings, runs, values, *moments, step_count))
        start = stop
    return segments
