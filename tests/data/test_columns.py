import numpy as np
import pytest

from ray_fair.core.errors import InputError
from ray_fair.data.tables import features
from tests.data.factories import load_columns


@pytest.mark.parametrize(
    ("cells", "keys", "labels"),
    [
        ([0, 1, -1, ""], {"unlabelled": -1}, [0, 1, -1, -1]),
        ([0, 1, -1, ""], {"classes": [0, 1]}, [0, 1, -1, -1]),
        (["yes", "no", -1], {}, [1, 0, -1]),
        (["+", "-", "0"], {"unlabelled": []}, [1, 2, 0]),
        ([-1, 1, 1, ""], {}, [0, 1, 1, -1]),
        ([-1, 0, 1, 1], {"unlabelled": []}, [0, 1, 2, 2]),
        ([-1, 0, 1, 99], {"unlabelled": [99, -1]}, [-1, 0, 1, -1]),
        ([-1, 0, 1, 99], {"unlabelled": 99, "classes": [-1, 0, 1]}, [0, 1, 2, -1]),
        ([-2, -1, 0, 1], {}, [0, 1, 2, 3]),
        (["0.0", "1", "NA", "1.0"], {}, [0, 1, -1, 1]),
        ([0, 1, 1, 0], {"positive": 0}, [1, 0, 0, 1]),
        ([10, 9, 2, 2], {}, [2, 1, 0, 0]),
        (["Yes", "no", "?", "YES"], {}, [1, 0, -1, 1]),
        (["TRUE", "FALSE", "TRUE", ""], {"positive": False}, [0, 1, 0, -1]),
        (["yes", "no", "no", "yes"], {"positive": True}, [1, 0, 0, 1]),
        (["approve", "deny", "NA", "deny"], {"positive": "approve"}, [1, 0, -1, 0]),
        (["none", "mild", "severe", ""], {"unlabelled": []}, [1, 0, 2, -1]),
    ],
)
def test_parses_labels(tmp_path, cells, keys, labels):
    assert load_columns(tmp_path, y=cells, keys=keys).labels.tolist() == labels


def test_keeps_unlabelled_nodes_without_class(tmp_path):
    dataset = load_columns(tmp_path, y=[0] * 20 + [1] * 16 + [-1] * 24, keys={"unlabelled": -1})
    assert (dataset.stats.nodes, dataset.stats.labelled, dataset.stats.classes) == (60, 36, 2)


def test_preserves_group_names(tmp_path):
    names = ["Theory (ML)", "Theory [ML]", "age>=40"]
    dataset = load_columns(tmp_path, s=[*names, "unknown"])
    assert [dataset.group_names[group] for group in dataset.sensitive[:3]] == names
    assert dataset.sensitive[3] == -1


def test_merges_group_spellings_in_declared_order(tmp_path):
    cells = ["Zoë", "Zoe\u0308", "ＮＡ", "NA", "NA"]
    dataset = load_columns(tmp_path, s=cells, keys={"groups": ["zoë", "NA"]})
    assert dataset.sensitive.tolist() == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"s": ["EU", "NA", "AS"]}, "line 3: 'NA' in column s may be a category or a missing"),
        ({"s": ["Europe", "NA", "Asia"]}, r"add ungrouped: \[NA\]"),
        ({"s": ["Europe", "na"]}, r"add ungrouped: \[na\]"),
        ({"y": ["Europe", "NA", "Asia"]}, r"add unlabelled: \[NA\]"),
        ({"s": ["Hindu", "None", "Sikh"]}, r"add ungrouped: \[None\]"),
        ({"s": ["+", "-", "0"]}, r'add ungrouped: \["-"\]'),
        ({"y": [-1, 0, 1]}, r"add unlabelled: \[-1\]"),
        ({"y": ["-1.0", 1, 2, 3]}, r"add unlabelled: \[-1.0\]"),
        ({"y": [-100, 0, 1]}, r"add unlabelled: \[-100\]"),
        ({"y": [-1, 0, 1, 99], "keys": {"unlabelled": 99}}, r"add unlabelled: \[99, -1\]"),
        ({"y": [0, 1, 2], "keys": {"classes": [0, 1]}}, "'2' in column y is not under classes"),
        ({"s": [-1, 0, 1]}, r"add ungrouped: \[-1\]"),
        ({"s": ["m", "f"] * 5 + ["mm"]}, "line 12: 'mm' in column s would be a third value"),
        ({"y": [0, 1] * 5 + [5]}, "line 12: '5' in column y would be a third value"),
        ({"s": ["m", "m", ""]}, "contains only 'm'"),
        ({"y": np.arange(1200) / 7}, "the limit is 1,000"),
        ({"s": ["a", "b", "c"], "keys": {"groups": ["a", "b"]}}, "'c' in column s is not under"),
        ({"p": ["train", "tset", "val"], "keys": {"split": "p"}}, "line 3: 'tset' in column p"),
        ({"p": ["train", "test"], "keys": {"split": "p"}}, "marks no node as val"),
        ({"x": ["1,234", "5"]}, "line 2: '1,234' in column x may have a decimal mark"),
        ({"x": ["5", "1.234"], "separator": ";"}, "line 3: '1.234' in column x may have"),
        ({"x": ["1,5", "2.5"]}, "line 3: '2.5' in column x has another decimal mark"),
        ({"x": ["$1", "€2"]}, "is not a number"),
        ({"x": ["1 2", "3"]}, "is not a number"),
        ({"x": range(10_001), "keys": {"categorical": "x"}}, "the limit is 10,000"),
    ],
)
def test_rejects_ambiguous_or_invalid_column(tmp_path, columns, expected):
    with pytest.raises(InputError, match=expected):
        load_columns(tmp_path, **columns)


@pytest.mark.parametrize(
    ("columns", "values"),
    [
        ({"x": ["1.234", "5"]}, [1.234, 5]),
        ({"x": ["1.234", "5"], "z": ["0,5", "1"], "separator": ";"}, [1234, 5]),
        ({"x": ["1,234", "5"], "z": ["0,5", "1"]}, [1.234, 5]),
        ({"x": ["1,234", "5"], "z": ["0.5", "1"]}, [1234, 5]),
        ({"x": ["1.234", "5"], "keys": {"decimal": ","}}, [1234, 5]),
        ({"x": ["1\u00a0234,5", "(2)"]}, [1234.5, -2]),
        ({"x": ["50%", "0.25"]}, [0.5, 0.25]),
        ({"x": [1, "NA", 4], "keys": {"fill": "mean"}}, [1, 2.5, 4]),
        ({"x": [1, "", 4], "keys": {"fill": "zero"}}, [1, 0, 4]),
        ({"x": [1e9, 1e9 + 2], "keys": {"scale": "standard"}}, [-1, 1]),
        ({"x": [0.1] * 3, "keys": {"scale": "standard"}}, [0, 0, 0]),
    ],
)
def test_parses_numbers(tmp_path, columns, values):
    assert load_columns(tmp_path, **columns).features[:, 0] == pytest.approx(values)


def test_split_column_is_not_a_feature(tmp_path):
    dataset = load_columns(tmp_path, p=["Train", "validation", " test", ""], keys={"split": "p"})
    assert dataset.split.tolist() == [0, 1, 2, -1]
    assert dataset.feature_names == ("x",)


def test_one_hot_encodes_categorical_and_sensitive_columns(tmp_path):
    keys = {"categorical": "x", "sensitive_is_feature": True}
    dataset = load_columns(tmp_path, x=["Oslo", "Bern", "", "Oslo"], keys=keys)
    assert dataset.feature_names == ("x=Bern", "x=Oslo", "s=1")
    assert dataset.features.tolist() == [[0, 1, 0], [1, 0, 1], [0, 0, 0], [0, 1, 1]]


def test_preserves_column_order(tmp_path):
    columns = {f"f{index}": [index, -index] for index in range(40)}
    assert load_columns(tmp_path, **columns).features[0].tolist() == [7, *range(40)]


def test_rejects_oversized_feature_matrix(tmp_path, monkeypatch):
    monkeypatch.setattr(features, "MAX_DENSE_CELLS", 399)
    with pytest.raises(InputError, match="20 nodes × 20 features"):
        load_columns(tmp_path, x=range(20), keys={"categorical": "x"})


@pytest.mark.parametrize(
    ("cells", "keys", "expected"),
    [
        (["Male", "NA", "Female"], {}, [1, -1, 0]),
        (["Europe", "NA", "Asia"], {"ungrouped": []}, [1, 2, 0]),
        (["Europe", "NA", "Asia"], {"ungrouped": "NA"}, [1, -1, 0]),
        (["Europe", "NA", "Asia"], {"groups": ["NA", "Asia", "Europe"]}, [2, 0, 1]),
        ([-1, 0, 1], {"ungrouped": []}, [0, 1, 2]),
        ([-1, 0, 1], {"groups": [0, 1]}, [-1, 0, 1]),
    ],
)
def test_parses_groups(tmp_path, cells, keys, expected):
    assert load_columns(tmp_path, s=cells, keys=keys).sensitive.tolist() == expected
