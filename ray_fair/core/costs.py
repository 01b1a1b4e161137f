"""Estimate the time, memory and disk space of a stage or run from dataset statistics alone."""

from dataclasses import dataclass
from typing import Any

from ray_fair.core.dataset_stats import DatasetStats

FLOAT_BYTES = 4
_ADAM_FLOATS_PER_WEIGHT = 4
"""The weight, its gradient and two moment estimates."""
_DEFAULT_HIDDEN_WIDTH = 128
_SPARSE_VALUE_COST = 7
"""The time of one non-zero feature value in a sparse product, relative to a dense one."""
_MAX_CPU_PACK_SIZE = 10
_MAX_SMALL_RUN_VALUE_COUNT = 2**19
"""Up to this many values in a run's features and hidden layers, a step is mostly call overhead."""
_MAX_LINEAR_RUN_VALUE_COUNT = 2**25
"""A linear model's step is always mostly call overhead, so only memory limits its pack."""
_DEVICE_BYTES_PER_NONZERO = 100
"""On a GPU, a feature matrix is densified if that takes fewer bytes than this per non-zero."""
_DEVICE_BYTES_PER_DIRECTED_EDGE = 100
_DEVICE_FLOATS_PER_HIDDEN_STATE = 12
_DEVICE_FLOATS_PER_MASK = 8
_DEVICE_COPIES_OF_WEIGHTS = 80
"""Adam's state, and the snapshots of the 32 epochs between two polls."""


@dataclass(frozen=True, kw_only=True)
class Cost:
    """The estimated resource usage of one stage or run."""

    seconds: float = 1.0
    """The approximate time on one CPU core."""
    memory: int = 0
    """A lower bound in bytes, so that no run that fits is rejected."""
    device_memory: int = 0
    """An upper estimate of the GPU bytes that the stage or run adds to a pack."""
    disk: int = 0
    """The approximate size of the stored output in bytes."""


UNKNOWN_COST = Cost()


@dataclass(frozen=True)
class CostModel:
    """A linear model of a method's time per step, fitted by `python -m benchmarks.rates`."""

    step_milliseconds: float
    """The fixed time per step. The `per_*` coefficients are nanoseconds per hidden unit."""
    per_feature_value: float
    per_edge: float
    per_node: float
    last_layer_is_hidden: bool = False

    def estimate_cost(self, params: Any, stats: DatasetStats) -> Cost:
        """Estimate the cost of training a network with `params` for `params.likely_steps`."""
        hidden_layer_count = getattr(params, "layers", 2) - 1 + self.last_layer_is_hidden
        if hasattr(params, "layers") and not hasattr(params, "hidden"):
            hidden_layer_count = 0  # SGC's layers are propagation hops, which are precomputed.
        width = getattr(params, "hidden", _DEFAULT_HIDDEN_WIDTH) if hidden_layer_count else 1
        extra_layer_count = max(0, hidden_layer_count - 1)
        value_count = stats.nodes * stats.features
        if stats.nonzero_features is not None:
            value_count = min(value_count, _SPARSE_VALUE_COST * stats.nonzero_features)
        nanoseconds = width * (
            self.per_feature_value * (value_count + extra_layer_count * stats.nodes * width)
            + (self.per_edge * stats.edges + self.per_node * stats.nodes) * (1 + extra_layer_count)
        )
        weight_count = stats.features * width + extra_layer_count * width**2
        hidden_state_count = stats.labelled // 10 * width * hidden_layer_count
        float_count = _ADAM_FLOATS_PER_WEIGHT * weight_count + hidden_state_count
        step_count = getattr(params, "likely_steps", 1)
        return Cost(
            seconds=step_count * (self.step_milliseconds / 1e3 + nanoseconds / 1e9),
            memory=FLOAT_BYTES * float_count if hasattr(params, "hidden") else 0,
            device_memory=_estimate_device_memory(params, stats, width, weight_count),
        )


def choose_cpu_pack_size(stats: DatasetStats, hidden_width: int) -> int:
    """Return `Stage.pack_size` for a network with `hidden_width` hidden units in total."""
    value_count = estimate_feature_bytes(stats) // FLOAT_BYTES + stats.nodes * hidden_width
    max_value_count = _MAX_SMALL_RUN_VALUE_COUNT if hidden_width else _MAX_LINEAR_RUN_VALUE_COUNT
    return _MAX_CPU_PACK_SIZE if value_count <= max_value_count else 1


def estimate_feature_bytes(stats: DatasetStats) -> int:
    """Return the size of one run's input matrix: dense, unless the features are very sparse."""
    dense_bytes = FLOAT_BYTES * stats.nodes * stats.features
    if stats.nonzero_features is None:
        return dense_bytes
    return min(dense_bytes, _DEVICE_BYTES_PER_NONZERO * stats.nonzero_features)


def _estimate_device_memory(params: Any, stats: DatasetStats, width: int, weight_count: int) -> int:
    layer_count: int = getattr(params, "layers", 2)
    floats_per_node: int = _DEVICE_FLOATS_PER_HIDDEN_STATE * max(width, stats.classes) * layer_count
    if hasattr(params, "masks"):
        # FairVGNN multiplies its weights first, and so forms no hidden layer.
        floats_per_node = _DEVICE_FLOATS_PER_MASK * params.masks
    float_count = floats_per_node * stats.nodes + _DEVICE_COPIES_OF_WEIGHTS * weight_count
    edge_bytes = _DEVICE_BYTES_PER_DIRECTED_EDGE * 2 * stats.edges * layer_count
    return estimate_feature_bytes(stats) + edge_bytes + FLOAT_BYTES * float_count


DEFAULT_COST_MODEL = CostModel(5, 0.08, 3, 10)
"""For a method without a cost model: approximately that of PyG's GCN."""
