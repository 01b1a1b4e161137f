"""Estimates the pack size and GPU memory of decoder runs."""

from ray_fair.core.costs import FLOAT_BYTES
from ray_fair.core.dataset_stats import DatasetStats
from ray_fair.core.registry import Params
from ray_fair.link.decoders.params import ConvolutionParams, FairgtParams, GatParams, GfameParams

_MAX_CPU_PACK_SIZE = 10
# Up to this many values in a run's hidden layers, an epoch is mostly call overhead.
_MAX_SMALL_RUN_VALUE_COUNT = 2**17

_FEATURE_COPY_COUNT = 3
_BYTES_PER_NONZERO = 300
_WEIGHT_COPY_COUNT = 80
"""Adam's state, and the snapshots of the 32 epochs between two polls."""
_BYTES_PER_EDGE = 1000
"""The patterns of messages and pairs, and the validation logits of 32 epochs with their sort."""
_BYTES_PER_EDGE_AND_HEAD = 100
_STATES_PER_LAYER = 6
_STATES_OUTSIDE_LAYERS = 8
_FAIRGT_STATES_PER_LAYER = 60


def get_cpu_pack_size(params: Params, stats: DatasetStats) -> int:
    """Return the maximum number of runs that a CPU trains as one batch."""
    width, layer_count = _get_width_and_depth(params)
    is_small = stats.nodes * width * layer_count <= _MAX_SMALL_RUN_VALUE_COUNT
    return _MAX_CPU_PACK_SIZE if is_small else 1


def estimate_device_memory(params: Params, stats: DatasetStats) -> int:
    """Return an upper estimate of the GPU bytes that one run adds to a pack."""
    width, layer_count = _get_width_and_depth(params)
    weight_count = (stats.features + (layer_count - 1) * width) * width
    floats_per_node = (_STATES_OUTSIDE_LAYERS + _STATES_PER_LAYER * layer_count) * width
    bytes_per_edge = _BYTES_PER_EDGE
    if isinstance(params, GatParams):
        bytes_per_edge += _BYTES_PER_EDGE_AND_HEAD * params.heads * (1 + layer_count)
    elif isinstance(params, GfameParams):
        weight_count *= params.experts
        floats_per_node += 3 * (params.experts + params.top) * width * layer_count
        floats_per_node += 3 * params.contrast_nodes
    elif isinstance(params, FairgtParams):
        weight_count += 8 * width**2 * layer_count
        floats_per_node += _FAIRGT_STATES_PER_LAYER * width * layer_count + len(stats.group_sizes)
    feature_bytes = _FEATURE_COPY_COUNT * FLOAT_BYTES * stats.nodes * stats.features
    if stats.nonzero_features is not None:
        feature_bytes = min(feature_bytes, _BYTES_PER_NONZERO * stats.nonzero_features)
    float_count = floats_per_node * stats.nodes + _WEIGHT_COPY_COUNT * weight_count
    return feature_bytes + bytes_per_edge * stats.edges + FLOAT_BYTES * float_count


def _get_width_and_depth(params: Params) -> tuple[int, int]:
    """Return the width and layer count: the `gcn` decoder's defaults if `params` has none."""
    if not isinstance(params, ConvolutionParams | FairgtParams):
        params = ConvolutionParams.model_validate({})
    return params.hidden, params.layers
