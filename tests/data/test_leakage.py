from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from ray_fair.data.leakage import LabelLeak, find_label_leaks
from ray_fair.data.sources import load_dataset
from tests.data.factories import (
    RANDOM_NODE_COUNT,
    get_error_message,
    load_tables,
    make_random_tables,
)

NODES, EDGES = make_random_tables()
LABELS = (NODES.approved == "granted").to_numpy().astype(int)
ROWS = np.arange(RANDOM_NODE_COUNT)
LEAKS = {
    "copy": (LABELS, {}),
    "affine copy": (7 - 3 * LABELS, {}),
    "copy with one error": (LABELS ^ (ROWS == 0), {}),
    "thresholded score": (LABELS + ROWS / 200, {}),
    "non-monotonic code": (2 * (ROWS % 3) + LABELS, {}),
    "categorical": ([f"r{code}" for code in 2 * (ROWS % 3) + LABELS], {"categorical": "outcome"}),
    "missing in one class": (np.where(LABELS, ROWS / 2, np.nan), {"fill": "mean"}),
}


@pytest.mark.parametrize("case", LEAKS)
def test_rejects_leaking_column_unless_kept(tmp_path, case):
    values, keys = LEAKS[case]
    nodes = NODES.assign(outcome=values)
    message = get_error_message(tmp_path, nodes, EDGES, **keys)
    assert "leaks the label: column outcome" in message
    assert "income" not in message
    dataset = load_tables(tmp_path, nodes, EDGES, keep="Outcome", **keys)
    assert set(dataset.source_columns) == {"income", "outcome"}


def test_keep_exempts_only_listed_columns(tmp_path):
    nodes = NODES.assign(first=LABELS, second=LABELS)
    assert "column second" in get_error_message(tmp_path, nodes, EDGES, keep="first")


@pytest.mark.parametrize("make_matrix", [np.asarray, sparse.csr_array])
def test_finds_only_the_leaking_feature(make_matrix):
    dataset = load_dataset("synthetic_text")
    assert not find_label_leaks(dataset)
    features = dataset.features.copy()
    features[:, 7] = (1 - dataset.labels) * np.arange(1, 401)
    leaks = find_label_leaks(replace(dataset, features=make_matrix(features)))
    assert leaks == [LabelLeak("7", 1.0)]


@pytest.mark.parametrize(("node_count", "positive_count"), [(400, 4), (400, 12), (60_000, 20)])
def test_rare_class_has_no_false_positive_or_negative(node_count, positive_count):
    rng = np.random.default_rng(node_count)
    labels = (rng.permutation(node_count) < positive_count).astype(int)
    noise = [rng.integers(value_count, size=node_count) for value_count in (2, 40, 400, 10**6)]
    features = np.column_stack([*noise, labels]).astype(np.float32)
    dataset = replace(load_dataset("synthetic_text"), features=features, labels=labels)
    assert find_label_leaks(dataset) == [LabelLeak("4", 1.0)]
