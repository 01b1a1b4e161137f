import csv
import io

import numpy as np
import pandas as pd
import pytest

from ray_fair.core.errors import InputError
from ray_fair.data.base_source import READER_VERSION
from ray_fair.data.dataset import Dataset
from ray_fair.data.sources import load_dataset
from tests.data.factories import (
    EDGES,
    NODES,
    format_rows,
    get_error_message,
    list_undirected_edges,
    load_tables,
    write_dataset,
)
from tests.harness import assert_matches_snapshot

ROWS = [line.split(",") for line in NODES.splitlines()]
FRAME = pd.read_csv(io.StringIO(NODES))


def test_reads_table_values(tmp_path):
    dataset = load_tables(tmp_path, scale="none")
    assert dataset.features.tolist() == [
        [30, 1200.5, 1],
        [40, -0.25, 0],
        [50, 31000.75, 1],
        [60, 4.5, 0],
    ]
    assert dataset.features.dtype == np.float32
    assert dataset.edges.tolist() == [[0, 1], [0, 3], [2, 3]]
    assert dataset.labels.tolist() == [1, 0, -1, 1]
    assert dataset.sensitive.tolist() == [1, 0, 0, 1]
    assert (dataset.class_names, dataset.group_names) == (("denied", "granted"), ("Female", "Male"))
    assert Dataset.from_arrays(dataset.to_arrays()).checksum == dataset.checksum


def test_reader_matches_snapshot(tmp_path):
    dataset = load_tables(tmp_path, categorical=["member"], sensitive_is_feature=True)
    assert_matches_snapshot("reader", READER_VERSION, [*dataset.features.ravel(), *dataset.labels])


EQUIVALENT_NODE_TABLES = {
    "semicolons and decimal commas": NODES.replace(",", ";").replace(".", ","),
    "tabs": NODES.replace(",", "\t"),
    "pipes": NODES.replace(",", "|"),
    "aligned": NODES.replace(",\n", ",NA\n").replace(",", "   "),
    "BOM and CRLF": "\ufeff" + NODES.replace("\n", "\r\n"),
    "CR": NODES.replace("\n", "\r"),
    "padded cells": NODES.replace(",", " , "),
    "header case": NODES.replace("user_id", "User ID").replace("gender", "GENDER"),
    "value case": NODES.replace("1,Male", "1,male."),
    "empty rows": NODES.replace("\n407", "\n\n  \n,,,,,\n,,\n407") + ",,,,,\n",
    "title": "Loans by gender, 2024\n\nsep=,\n" + NODES,
    "quoted": format_rows(ROWS, quoting=csv.QUOTE_ALL),
    "separator ends each line": NODES.replace("\n", ",\n"),
    "separator ends the header": NODES.replace("\n", ",\n", 1),
    "pandas index": FRAME.to_csv(),
    "NumPy header": "# " + NODES,
    "float ids": NODES.replace("12,30", "1.2e+01,30").replace("407,", "407.0,"),
    "booleans": NODES.replace(",1,", ",TRUE,").replace(",0,", ",false,"),
    "thousands": NODES.replace("1200.5", '"1,200.5"').replace("31000.75", '"$31,000.75"'),
    "space before a quote": NODES.replace("1200.5", ' "1,200.5"'),
    "minus sign": NODES.replace("-", "−"),
    "parquet": FRAME.to_parquet(),
    "parquet with other types": FRAME.astype(
        {"user_id": float, "gender": "category", "member": bool}
    )
    .set_axis([5, 3, 8, 1])
    .to_parquet(),
}


@pytest.mark.parametrize("variant", EQUIVALENT_NODE_TABLES)
def test_equivalent_tables_have_equal_checksum(tmp_path, variant):
    assert (
        load_tables(tmp_path, EQUIVALENT_NODE_TABLES[variant]).checksum
        == load_tables(tmp_path).checksum
    )


@pytest.mark.parametrize("seed", range(20))
def test_random_tables_round_trip_in_any_dialect(tmp_path, seed):
    rng = np.random.default_rng(seed)
    ids = [f"{rng.choice(['', 'n'])}{i}" for i in rng.choice(2**62, 15, replace=False)]
    values = rng.normal(size=(15, 3)).round(rng.choice([1, 2, 4, 9])).astype(np.float32)
    texts = ["".join(rng.choice(list('ab,;|"é \n\t'), 8)) + "z" for _ in ids]
    groups, pairs = rng.permutation(15) % 3, rng.integers(15, size=(30, 2))
    mark = rng.choice([".", ","])
    rows = [["id", "a", "b", "c", "s", "bio"]] + [
        [node, *(str(x).replace(".", mark) for x in row), group, text]
        for node, row, group, text in zip(ids, values, groups, texts, strict=True)
    ]
    nodes, edges = (
        format_rows(
            table, delimiter=rng.choice(list(",;\t|")), lineterminator=rng.choice(["\n", "\r\n"])
        )
        for table in (rows, [[ids[u], ids[v]] for u, v in pairs])
    )
    keys = {"id": "id", "label": None, "positive": None, "sensitive": "s", "text": "bio"}
    dataset = load_tables(tmp_path, nodes, edges, scale="none", **keys)
    assert np.array_equal(dataset.features, values)
    assert dataset.sensitive.tolist() == groups.tolist()
    assert dataset.texts == tuple(" ".join(text.split()) for text in texts)
    assert dataset.edges.tolist() == list_undirected_edges(pairs)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (
            "Title\n\n" + NODES.replace("\n9,50", "\n\n9,"),
            "nodes.csv, line 7: column age has no value",
        ),
        (NODES.replace(",40,", ",forty,"), "line 3: 'forty' in column age is not a number"),
        (NODES.replace(",40,", ",inf,"), "line 3: inf in column age"),
        (NODES.replace(",40,", ",1e39,"), "line 3: 1e+39 in column age"),
        (NODES.replace("\n9,", "\n12.0,"), "line 4: id '12' is already used"),
        (NODES.replace("\n9,", "\n,"), "line 4: column user_id has no id"),
        (NODES.replace("\n9,", "\n6.5,"), "line 4: id '6.5' is not an integer"),
        (NODES + "Total,180,32205.5,2,,\n", "line 6: column user_id has no id"),
        (NODES.replace("40,", ""), "line 3: expected 6 cells, found 5"),
        (NODES.replace("denied", '"denied'), "line 3: a value opens with a quote"),
        (NODES.replace("Female", "Fémale").encode("latin-1"), "line 3: the file is not UTF-8"),
        (NODES.replace("40,", "é"), "line 3: expected 6 cells"),
        (FRAME.assign(**{"approved.1": 1}).to_csv(), "a duplicate of the label"),
        (NODES.encode("utf-16"), "is not UTF-8"),
        (NODES.replace("member", "approved"), "2 columns named approved"),
        (NODES.replace("member", "age"), "2 columns named age"),
        (NODES.replace("member", "test_mask"), "column test_mask marks a split"),
        (NODES.replace("member", ""), "a column has no name"),
        (NODES.replace("gender", "gendre"), "Did you mean gendre?"),
        (NODES.splitlines()[0], "no rows of data"),
        ("", "is empty"),
        (b"PAR1 truncated", "cannot be read as a table"),
        (FRAME.assign(age=[[1]] * 4).to_parquet(), "row 1: column age has type list"),
        (FRAME.assign(age=[1, None, 2, 3]).to_parquet(), "row 2: column age has no value"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_rejects_invalid_node_table(tmp_path, nodes, expected):
    assert expected in get_error_message(tmp_path, nodes)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"sensitiv": "gender"}, "Did you mean sensitive?"),
        ({"sensitive": None}, "the key sensitive is required"),
        ({"scale": "minmax"}, "scale: 'minmax' is not valid"),
        ({"encoding": "base64"}, "encoding: 'base64' is not valid"),
        ({"drop": "age", "keep": "age"}, "under both drop and keep"),
        ({"label": None}, "need the key label"),
        ({"positive": None}, "positive: denied or positive: granted"),
        ({"positive": "grantd"}, "Did you mean granted?"),
        ({"categorical": ["approved"]}, "under both label and categorical"),
        ({"text": "approved"}, "under both label and text"),
        ({"drop": ["age", "income", "member"]}, "no column left for features"),
    ],
)
def test_rejects_invalid_schema(tmp_path, keys, expected):
    assert expected in get_error_message(tmp_path, **keys)


def test_id_column_is_not_an_implicit_feature(tmp_path):
    assert "Add id: user_id" in get_error_message(tmp_path, NODES, "0,1\n", id=None)


def test_schema_tolerates_case_bom_and_backslashes(tmp_path):
    path = write_dataset(tmp_path / "tables", NODES, EDGES)
    expected = load_dataset(path).checksum
    variant_path = tmp_path / "variant.yml"
    variant_path.write_bytes(
        b"\xef\xbb\xbfNodes: tables\\nodes.csv\r\nedges: ./tables/edges.csv\r\nID: User_Id\r\n"
        b"label: Approved\r\npositive: GRANTED\r\nsensitive: gender\r\ndrop:\r\nscale: Standard\r\n"
    )
    assert load_dataset(variant_path).checksum == expected


def test_paths_are_relative_to_dataset_file(tmp_path, monkeypatch):
    path = write_dataset(tmp_path / "graphs" / "first try")
    write_dataset(tmp_path / "elsewhere", NODES.replace("30", "99"))
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert load_dataset(path).checksum == load_dataset("../graphs/first try/graph.yaml").checksum
    assert load_dataset(path).checksum != load_dataset("graph.yaml").checksum


def test_error_names_missing_table(tmp_path):
    path = write_dataset(tmp_path)
    (tmp_path / "edges.csv").rename(tmp_path / "Edges.tsv")
    with pytest.raises(InputError, match=r"edges: there is no file .* Did you mean Edges.tsv"):
        load_dataset(path)
