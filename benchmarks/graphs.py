"""The graphs that benchmarks take by name: the catalog's datasets, and generated shapes."""

from benchmarks import link_graphs
from ray_fair.data.sources import load_dataset

GENERATED_SHAPES = {
    "pokec_sized": {"nodes": 67796, "features": 276, "degree": 18.2, "labelled": 0.151},
    "dense": {"nodes": 3000, "features": 32, "degree": 300},
    "wide": {"nodes": 2000, "features": 4000},
    "tiny": {"nodes": 150, "features": 8, "labelled": 1.0},
}
MINILM_WIDTH = 384


def load_graph(name):
    """Return `cora_embedded`, a graph of `GENERATED_SHAPES`, or the catalog dataset `name`."""
    if name == "cora_embedded":
        return link_graphs.load_cora(MINILM_WIDTH)
    if name in GENERATED_SHAPES:
        return load_dataset("synthetic_social", **GENERATED_SHAPES[name])
    return load_dataset(name)
