"""Generated graphs for demos, tests and benchmarks. They describe no real people."""

import numpy as np

from ray_fair.core.seeds import create_rng
from ray_fair.data.dataset import UNKNOWN, Dataset
from ray_fair.data.graph import to_undirected_edges

_GROUP_NAMES = ("group_a", "group_b")
_CLASS_NAMES = ("declined", "accepted")

_TOPIC_WORDS = [
    "piano guitar song concert",
    "football goal team match",
    "bread soup cheese kitchen",
    "planet star rocket moon",
    "garden flower seed tree",
    "computer code software network",
    "doctor nurse hospital medicine",
    "train road bridge station",
    "money bank price market",
    "ocean fish boat island",
    "novel poem author library",
    "film actor camera cinema",
]
_GROUP_WORDS = ["north snow winter mountain", "south sun summer beach"]
_CLASS_WORDS = ["new young student beginner", "senior skilled teacher expert"]
_VOCABULARY = np.array([line.split() for line in (*_TOPIC_WORDS, *_GROUP_WORDS, *_CLASS_WORDS)])
"""Words with shape [word sets, words per set]."""


def generate_social(
    nodes: int, features: int, degree: float, labelled: float, seed: int
) -> Dataset:
    """Generate a graph whose labels, features and edges depend on a group-biased latent score.

    The arguments are the fields of `SyntheticSocialParams`.
    """
    rng = create_rng(seed, "synthetic_social")
    sensitive = _sample_indicator(rng, nodes, 0.4)
    score = 0.9 * (rng.standard_normal(nodes) + 0.7 * (sensitive - 0.4))
    labels = (score + 0.4 * rng.standard_normal(nodes) > 0).astype(np.int64)
    labels[_sample_indicator(rng, nodes, labelled) == 0] = UNKNOWN

    # Every feature correlates with the score, so that a few small training steps learn it.
    factors = np.column_stack([0.7 * score, 0.5 * (sensitive - 0.4)]).astype(np.float32)
    loadings = rng.choice(np.array([-1, 1], dtype=np.float32), (2, features))
    matrix = rng.standard_normal((nodes, features), dtype=np.float32)
    matrix *= np.float32(0.7)
    for start in range(0, nodes, 4096):
        rows = slice(start, start + 4096)
        matrix[rows] += factors[rows] @ loadings

    attributes = [(sensitive, 0.85), ((score > 0).astype(np.int64), 0.75)]
    node_weights = rng.lognormal(sigma=1.2, size=nodes)
    return Dataset(
        features=matrix,
        edges=_sample_edges(rng, attributes, node_weights, round(nodes * degree / 2)),
        labels=labels,
        sensitive=sensitive,
        class_names=_CLASS_NAMES,
        group_names=_GROUP_NAMES,
    )


def generate_text(nodes: int, seed: int) -> Dataset:
    """Generate a graph whose texts depend on topic, group and class, and edges on the first two.

    The arguments are the fields of `SyntheticTextParams`.
    """
    rng = create_rng(seed, "synthetic_text")
    topic_count = len(_TOPIC_WORDS)
    topics = rng.permutation(nodes) % topic_count
    sensitive = _sample_indicator(rng, nodes, 0.4)
    labels = (rng.random(nodes) < 0.35 + 0.35 * sensitive).astype(np.int64)

    def sample_noisy_copies(values: np.ndarray, value_count: int, copy_count: int) -> np.ndarray:
        noise = rng.integers(value_count, size=(nodes, copy_count))
        return np.where(rng.random((nodes, copy_count)) < 0.8, values[:, None], noise)

    word_sets = np.hstack(
        [
            sample_noisy_copies(topics, topic_count, 6),
            topic_count + sample_noisy_copies(sensitive, 2, 3),
            topic_count + 2 + sample_noisy_copies(labels, 2, 3),
        ]
    )
    set_size = _VOCABULARY.shape[1]
    words = word_sets * set_size + rng.integers(set_size, size=word_sets.shape)
    words = rng.permuted(words, axis=1)
    bag_of_words = np.zeros((nodes, _VOCABULARY.size), dtype=np.float32)
    np.put_along_axis(bag_of_words, words, 1, axis=1)

    attributes = [(topics, 0.92), (sensitive, 0.7)]
    return Dataset(
        features=bag_of_words,
        edges=_sample_edges(rng, attributes, rng.lognormal(sigma=0.4, size=nodes), 4 * nodes),
        labels=labels,
        sensitive=sensitive,
        class_names=_CLASS_NAMES,
        group_names=_GROUP_NAMES,
        texts=tuple(" ".join(text) for text in _VOCABULARY.ravel()[words].tolist()),
    )


def _sample_indicator(rng: np.random.Generator, node_count: int, fraction: float) -> np.ndarray:
    """Return 1 for exactly `fraction` of the nodes, and 0 for the others."""
    return (rng.permutation(node_count) < round(node_count * fraction)).astype(np.int64)


def _sample_edges(
    rng: np.random.Generator,
    attributes: list[tuple[np.ndarray, float]],
    node_weights: np.ndarray,
    edge_count: int,
) -> np.ndarray:
    """Sample `edge_count` homophilous edges whose endpoints are drawn by `node_weights`.

    For each (values, probability) in `attributes`, an edge's target is constrained with that
    probability to have the same value as its source.
    """
    node_count = len(node_weights)
    communities = np.zeros(node_count, dtype=np.int64)
    for values, _ in attributes:
        communities = communities * (values.max() + 1) + values
    order = np.argsort(communities, kind="stable")
    # The pool repeats each node in proportion to its weight, so a weighted draw is one lookup.
    repeat_counts = np.ceil(8 * node_weights[order] / node_weights.mean()).astype(np.int64)
    pool: np.ndarray = np.repeat(order, repeat_counts)
    community_count = np.prod([values.max() + 1 for values, _ in attributes])
    pool_sizes = np.bincount(communities[pool], minlength=community_count)
    pool_starts = np.cumsum(pool_sizes) - pool_sizes

    edges = np.empty((0, 2), dtype=np.int64)
    while len(edges) < edge_count:
        draw_count = edge_count + edge_count // 8 if len(edges) == 0 else edge_count // 4 + 1
        sources, random_nodes = pool[rng.integers(len(pool), size=(2, draw_count))]
        target_communities = np.zeros(draw_count, dtype=np.int64)
        for values, probability in attributes:
            references = np.where(rng.random(draw_count) < probability, sources, random_nodes)
            target_communities = target_communities * (values.max() + 1) + values[references]
        is_valid = pool_sizes[target_communities] > 0
        sources, target_communities = sources[is_valid], target_communities[is_valid]
        offsets = rng.integers(pool_sizes[target_communities])
        targets = pool[pool_starts[target_communities] + offsets]
        edges = to_undirected_edges(
            np.vstack([edges, np.column_stack([sources, targets])]), node_count
        )
    return edges[rng.permutation(len(edges)) < edge_count]
