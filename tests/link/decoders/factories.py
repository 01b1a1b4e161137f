"""Factories for small float64 batches of decoders."""

from functools import cache

import numpy as np
import torch
from scipy import sparse

from ray_fair.core.stages import StageContext
from ray_fair.link.decoders.catalog import DECODERS
from ray_fair.link.decoders.training import DecoderRun, DecoderTraining, create_decoder
from ray_fair.link.splits import split_edges
from ray_fair.nn.backend import Backend
from tests.link.factories import (
    make_text_graph,
)

NODE_COUNT = 200
GRAPH_DECODERS = [name for name, method in DECODERS.items() if method.entry]
DECODER_EDGES = [
    (name, edges)
    for name in GRAPH_DECODERS
    for edges in ("all", "dropedge", "fairdrop")
    if edges != "dropedge" or "edge_dropout" in DECODERS[name].params.model_fields
]


@cache
def create_features(density, seed=0):
    features = sparse.random_array((NODE_COUNT, 40), density=density, rng=seed).tocsr()
    return features.toarray() if density == 1 else features


@cache
def create_split(seed):
    return split_edges(make_text_graph().edges, NODE_COUNT, seed)


def create_sensitive():
    """Return the graph's groups, with −1 (unknown) for the first nine nodes."""
    sensitive = make_text_graph().sensitive.copy()
    sensitive[:9] = -1
    return sensitive


def create_run(name, seed=1, split_seed=None, features=None, **values):
    """Return a `DecoderRun`, ignoring those of `values` that decoder `name` does not accept."""
    params_class = DECODERS[name].params
    values = {"hidden": 16, "epochs": 4, "lr": 0.003, "contrast_nodes": 50} | values
    params = params_class(
        **{key: value for key, value in values.items() if key in params_class.model_fields}
    )
    features = create_features(1) if features is None else features
    return DecoderRun(features, create_split(split_seed or seed), params, seed)


def create_training(name, runs, device="cpu", sensitive=None, dtype=torch.float64):
    backend = Backend(device, dtype)
    sensitive = create_sensitive() if sensitive is None else sensitive
    return DecoderTraining(create_decoder(name, runs, backend), runs, sensitive, "strict", backend)


def fit_runs(name, runs, context=None, **options):
    context = context or StageContext()
    return create_training(name, runs, context.device, **options).fit(context)


def get_pairs(pattern):
    """Return the pattern's entries as an array of (row, column)."""
    return torch.stack([pattern.rows, pattern.columns], 1).cpu().numpy()


def assert_results_close(actual, expected, tolerance):
    for name, curve in expected.curves.items():
        np.testing.assert_allclose(actual.curves[name], curve, rtol=tolerance, err_msg=name)
    for epoch in ("best", "last"):
        for split_name, logits in vars(getattr(expected, epoch)).items():
            actual_logits = getattr(getattr(actual, epoch), split_name)
            np.testing.assert_allclose(actual_logits, logits, rtol=tolerance, atol=tolerance)
