import json

import pandas as pd
import pytest

from ray_fair.core.errors import InputError
from ray_fair.report.analysis import snapshot
from tests.report.factories import make_frame, make_run_rows

ADDED_KEYS = ("model.dropout", "model.weight_decay", "model.selection")


def test_later_file_replaces_a_configuration_that_predates_a_parameter(tmp_path):
    point = {"dataset": "dblp", "model": "gcn"}
    old_rows = make_run_rows(point, seeds=[1, 2])
    for row in old_rows:
        values = json.loads(row["settings"])
        row["settings"] = json.dumps({k: v for k, v in values.items() if k not in ADDED_KEYS})
    files = {
        "old": old_rows,
        "default": make_run_rows(point, seeds=[3]),
        "changed": make_run_rows(point | {"model.dropout": 0.5}, seeds=[4]),
    }
    for name, rows in files.items():
        snapshot.save_snapshot(make_frame(rows), set(), tmp_path / name)

    def load_seeds(*names):
        return snapshot.load_snapshot([tmp_path / name for name in names])["seed"].tolist()

    assert load_seeds("old", "default") == [3]
    assert load_seeds("old", "changed") == [1, 2, 4]


def save_run(path, model, versions):
    rows = make_run_rows(
        {"dataset": "dblp", "model": model}, seeds=[1, 2], versions=json.dumps(versions)
    )
    snapshot.save_snapshot(make_frame(rows), set(), path)
    return path


def test_later_file_outdates_other_versions(tmp_path):
    old_path = save_run(tmp_path / "old", "gcn", {"dataset=dblp": "old"})
    new_path = save_run(tmp_path / "new", "mlp", {"dataset=dblp": "new"})
    same_version_path = save_run(tmp_path / "same", "sgc", {"dataset=dblp": "new"})
    assert (
        snapshot.load_snapshot([old_path, new_path, same_version_path])["replaced"].tolist()
        == [True] * 2 + [False] * 4
    )
    assert (
        snapshot.load_snapshot([new_path, old_path])["replaced"].tolist()
        == [True] * 2 + [False] * 2
    )


def test_format_1_file_has_the_first_version_of_each_method(tmp_path):
    old_path = save_run(tmp_path / "old", "gcn", {})
    pd.read_csv(old_path).drop(columns=["format", "versions", "data_checksum"]).to_csv(
        old_path, index=False
    )
    for version, is_replaced in (("1", False), ("2", True)):
        new_path = save_run(tmp_path / "new", "mlp", {"model=gcn": version})
        assert (
            snapshot.load_snapshot([old_path, new_path])["replaced"].tolist()
            == [is_replaced] * 2 + [False] * 2
        )


def test_rejects_newer_format(tmp_path):
    path = save_run(tmp_path / "results.csv", "gcn", {})
    pd.DataFrame({"format": [snapshot.FORMAT_VERSION + 1]}).to_csv(path, index=False)
    with pytest.raises(InputError, match="upgrade ray_fair"):
        snapshot.load_snapshot([path])
