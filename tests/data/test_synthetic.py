import numpy as np
import pytest

from ray_fair.core.errors import InputError
from ray_fair.data.catalog import DATASETS
from ray_fair.data.graph import to_undirected_edges
from ray_fair.data.sources import load_dataset
from tests.harness import assert_matches_snapshot

GENERATORS = ["synthetic_social", "synthetic_text"]


@pytest.mark.parametrize("name", GENERATORS)
def test_matches_snapshot(name):
    dataset = load_dataset(name)
    numbers = [*dataset.features[:4].std(axis=1), *dataset.edges[::500, 1], *dataset.labels[:8]]
    assert_matches_snapshot(name, DATASETS[name].version, numbers)


@pytest.mark.parametrize("name", GENERATORS)
def test_seed_determines_graph(name):
    first, repeated, other = (
        load_dataset(name, nodes=20, seed=seed).checksum for seed in (1, 1, 2)
    )
    assert first == repeated != other


@pytest.mark.parametrize(("node_count", "degree"), [(20, 10), (333, 1), (5000, 18.2)])
def test_social_graph_has_requested_size(node_count, degree):
    dataset = load_dataset(
        "synthetic_social", nodes=node_count, features=3, degree=degree, labelled=0.2
    )
    stats = dataset.stats
    assert (stats.nodes, stats.features, stats.labelled) == (node_count, 3, round(0.2 * node_count))
    assert stats.edges == round(node_count * degree / 2)
    assert np.array_equal(dataset.edges, to_undirected_edges(dataset.edges, node_count))


def test_social_graph_is_homophilous_heavy_tailed_and_biased():
    dataset = load_dataset("synthetic_social", labelled=1)
    labels, groups = dataset.labels, dataset.sensitive
    degrees = np.bincount(dataset.edges.ravel())
    assert degrees.max() > 10 * degrees.mean()
    assert np.equal(*groups[dataset.edges].T).mean() > 0.8
    assert np.equal(*labels[dataset.edges].T).mean() > 0.65
    weights = np.linalg.lstsq(dataset.features[:1000], 2 * labels[:1000] - 1)[0]
    predicted, groups = dataset.features[1000:] @ weights > 0, groups[1000:]
    assert (predicted == labels[1000:]).mean() > 0.75
    assert predicted[groups == 1].mean() - predicted[groups == 0].mean() > 0.15


def test_texts_predict_edges():
    dataset = load_dataset("synthetic_text")
    words = [set(text.split()) for text in dataset.texts]
    random_pairs = np.random.default_rng(0).integers(len(words), size=dataset.edges.shape)
    edge_overlaps, random_overlaps = (
        np.array([len(words[u] & words[v]) for u, v in pairs])
        for pairs in (dataset.edges, random_pairs)
    )
    assert (edge_overlaps > random_overlaps).mean() + (
        edge_overlaps == random_overlaps
    ).mean() / 2 > 0.8
    assert dataset.features.sum(axis=1).tolist() == [len(word_set) for word_set in words]


@pytest.mark.parametrize(
    "params", [{"nodes": 30, "degree": 20}, {"nodes": 10**6, "features": 10**4}, {"labelled": 0}]
)
def test_rejects_invalid_sizes(params):
    with pytest.raises(InputError, match=r"dataset\."):
        load_dataset("synthetic_social", **params)
