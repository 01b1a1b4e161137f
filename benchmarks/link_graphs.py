"""Graphs for the link benchmarks: real edges and groups, with random embeddings as features."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import sparse

from ray_fair.data.dataset import UNKNOWN, Dataset
from ray_fair.data.graph import to_undirected_edges
from ray_fair.data.sources import load_dataset


def generate_embeddings(node_count, width):
    return np.random.default_rng(0).standard_normal((node_count, width), dtype=np.float32)


def load_cora(width):
    graph = load_dataset("cora")
    return replace(graph, features=generate_embeddings(len(graph.sensitive), width))


def load_pokec_n(width):
    directory = Path(os.environ["RAY_FAIR_DATA"]) / "pokec_n_graph"
    sensitive = np.load(directory / "sens.npy")[:, 0]
    adjacency = sparse.load_npz(directory / "edges.npz")
    return Dataset(
        features=generate_embeddings(len(sensitive), width),
        edges=to_undirected_edges(np.stack(adjacency.nonzero(), 1), len(sensitive)),
        labels=np.full(len(sensitive), UNKNOWN),
        sensitive=sensitive,
        class_names=(),
        group_names=("0", "1"),
    )
