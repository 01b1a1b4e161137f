import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData

import ray_fair
from ray_fair.core.errors import InputError
from ray_fair.data.dataset import TEST, TRAIN, UNKNOWN, VAL
from ray_fair.data.pyg import convert_pyg_data
from tests.node.factories import GCN_VALUES, make_dataset, make_node_runner


def make_data(**changes):
    dataset = make_dataset()
    arrays = {
        "x": dataset.features,
        "edge_index": dataset.edges.T,
        "y": dataset.labels,
        "sensitive": dataset.sensitive,
    }
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    return Data(**tensors | {"unlabelled": [-1], "ungrouped": [-1]} | changes)


def test_data_object_runs_like_equal_dataset(paths):
    metrics = ray_fair.run({"dataset": make_data(), **GCN_VALUES})
    assert metrics["test_auc"] == pytest.approx(
        make_node_runner().run(GCN_VALUES).metrics["test_auc"]
    )
    assert ray_fair.run({"dataset": make_data(x=-make_data().x), **GCN_VALUES}) != metrics
    names = ray_fair.load_results("single_runs")["dataset"]
    assert names.nunique() == 2
    assert f"pyg_{make_dataset().checksum[:8]}" in set(names)


def test_equivalent_attributes_have_equal_checksum():
    data = make_data()
    edge_index = data.edge_index
    variants = [
        {"edge_index": torch.cat([edge_index.flip(0), edge_index, torch.tensor([[3], [3]])], 1)},
        {"x": data.x.double().requires_grad_()},
        {"y": data.y[:, None]},
        {"y": data.y.float().masked_fill(data.y < 0, torch.nan), "unlabelled": None},
        {"y": data.y.masked_fill(data.y < 0, -100), "unlabelled": -100},
        {"sensitive": None, "sens": data.sensitive.numpy()},
    ]
    assert {convert_pyg_data(make_data(**variant)).checksum for variant in variants} == {
        make_dataset().checksum
    }
    assert np.array_equal(
        convert_pyg_data(make_data(x=data.x.to_sparse())).features.toarray(), data.x
    )


def test_converts_masks_and_indices_to_split():
    split = torch.arange(160) % 4
    masks = {
        "train_mask": split == 0,
        "val_mask": split == 1,
        "test_mask": (split == 2).nonzero()[:, 0],
    }
    assert convert_pyg_data(make_data(**masks)).split.tolist() == [TRAIN, VAL, TEST, UNKNOWN] * 40


def test_converts_texts_without_labels():
    dataset = convert_pyg_data(make_data(y=None, text=["two\n words"] * 160))
    assert (dataset.stats.classes, dataset.texts[0]) == (0, "two words")


_FULL_MASK = torch.ones(160, dtype=torch.bool)
_SIGNED = torch.arange(160) % 3 - 1
_PATH = torch.tensor([[0, 1, 2], [1, 2, 3]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sensitive": None}, "set data.sensitive"),
        ({"x": torch.full((160, 2), torch.nan)}, "NaN"),
        ({"x": torch.ones(160)}, "nodes × features"),
        ({"edge_index": torch.tensor([[0], [160]])}, "integers from 0 to 159"),
        ({"y": torch.ones(160, 2)}, "one number per node"),
        ({"y": torch.arange(160) / 7}, "distinct integers"),
        ({"sensitive": ["a", "b"] * 80}, "must contain numbers"),
        ({"train_mask": _FULL_MASK}, "set data.val_mask too"),
        (
            {"train_mask": _FULL_MASK, "val_mask": _FULL_MASK, "test_mask": _FULL_MASK},
            "shares nodes",
        ),
        ({"y": _SIGNED, "unlabelled": None}, r"Set data.unlabelled = \[-1\]"),
        ({"sensitive": _SIGNED, "ungrouped": None}, r"Set data.ungrouped = \[-1\]"),
        ({"sens": _SIGNED}, "data.sensitive and data.sens differ"),
        ({"edge_index": _PATH, "edge_weight": torch.tensor([1, -1, 1])}, "non-negative"),
        ({"edge_index": _PATH, "edge_attr": torch.tensor([1, 0, 1])}, "Set data.edge_weight"),
        ({"text": ["one"]}, "one string per node"),
    ],
)
def test_error_names_invalid_attribute(changes, message):
    with pytest.raises(InputError, match=message):
        ray_fair.run({"dataset": make_data(**changes), **GCN_VALUES})


def test_rejects_heterogeneous_graph():
    with pytest.raises(InputError, match="a HeteroData is not one"):
        ray_fair.run({"dataset": HeteroData(), **GCN_VALUES})


def test_empty_missing_lists_make_negative_values_categories():
    data = make_data(y=_SIGNED, sensitive=_SIGNED, unlabelled=[], ungrouped=[])
    dataset = convert_pyg_data(data)
    assert dataset.labels.tolist() == dataset.sensitive.tolist() == (_SIGNED + 1).tolist()


def test_negative_labels_outside_masks_are_unlabelled():
    split = (torch.arange(160) % 4).masked_fill(_SIGNED < 0, 3)
    masks = {"train_mask": split == 0, "val_mask": split == 1, "test_mask": split == 2}
    dataset = convert_pyg_data(make_data(y=_SIGNED, unlabelled=None, **masks))
    assert dataset.labels.tolist() == _SIGNED.tolist()


@pytest.mark.parametrize("name", ["edge_weight", "weight"])
def test_drops_edges_of_zero_weight(name):
    data = make_data(edge_index=_PATH, **{name: torch.tensor([0.5, 0, 2])})
    assert convert_pyg_data(data).edges.tolist() == [[0, 1], [2, 3]]


def test_rejects_leaking_feature_unless_kept():
    data = make_data()
    data.x[:, 2] = data.y
    with pytest.raises(InputError, match=r"set data.keep = \[2\]"):
        convert_pyg_data(data)
    data.keep = [2]
    assert np.array_equal(convert_pyg_data(data).features, data.x)
