import numpy as np
import pandas as pd
import pytest

from ray_fair.core.errors import InputError
from ray_fair.data.graph import to_undirected_edges
from tests.data.factories import (
    EDGES,
    EXPECTED_EDGES,
    NODES,
    RANDOM_NODE_COUNT,
    format_rows,
    get_error_message,
    list_undirected_edges,
    load_tables,
    make_random_tables,
)

FRAME = pd.DataFrame([[12, 407], [9, 33], [33, 12]])
NAMED_FRAME = FRAME.set_axis(["source", "target"], axis=1)
RANDOM_NODES, RANDOM_EDGES = make_random_tables()
EXPECTED_RANDOM_EDGES = list_undirected_edges(RANDOM_EDGES)

EQUIVALENT_EDGE_LISTS = {
    "header": "source,target\n" + EDGES,
    "unusual header": "lender,borrower\n" + EDGES,
    "title and header": "Edges from a survey\n\nFrom;To\n" + EDGES.replace(",", ";"),
    "sentence above": "Edges from source to target\n" + EDGES.replace(",", " "),
    "weights": EDGES.replace("\n", ",9\n"),
    "weight first": NAMED_FRAME.assign(weight=9)[["weight", "source", "target"]].to_csv(
        index=False
    ),
    "edge ids": FRAME.set_axis(["a", "b"], axis=1).rename_axis("edge_id").to_csv(),
    "pandas index": NAMED_FRAME.to_csv(),
    "pandas without names": FRAME.to_csv(),
    "pandas without names or index": FRAME.to_csv(index=False),
    "SNAP": "# Nodes: 12 Edges: 9\n# FromNodeId\tToNodeId\n" + EDGES.replace(",", "\t"),
    "KONECT": "% sym unweighted\n% 12 9 9\n" + EDGES.replace(",", " "),
    "NumPy header": "# source target\n" + EDGES.replace(",", " "),
    "NetworkX": EDGES.replace(",", " ").replace("\n", " {'weight': 1.5, 'kind': 2}\n"),
    "aligned": "  12   407\n9\t33 \r\n\n33 12",
    "floats": "1.2e+01 4.07e+02\n9.0 33.0\n3.300000000000000000e+01 12\n",
    "decimal commas": "12,0;407,0\n9,0;33,0\n33,0;12,0\n",
    "zero weight": "u,v,Weight\n" + EDGES.replace("\n", ",2\n") + "407,9,0\n407,33,-0.0e+00\n",
    "zero count": "count;a;b\n0,0;407;9\n1;12;407\n1;9;33\n1;33;12\n",
    "zero among fractions": EDGES.replace("\n", ",0.5\n") + "407,9,0\n",
    "zero in NetworkX": "12 407 {'weight': 1}\n9 33 {'weight': 1}\n33 12 {'weight': 2}\n"
    "407 9 {'weight': 0.0}\n",
    "zero type and time": NAMED_FRAME.assign(edge_type=0, time=0).to_csv(index=False),
    "list attribute": NAMED_FRAME.assign(tags=[[0]] * 3).to_parquet(),
    "parquet": NAMED_FRAME.to_parquet(),
}


@pytest.mark.parametrize("variant", EQUIVALENT_EDGE_LISTS)
def test_reads_equivalent_edge_lists(tmp_path, variant):
    assert (
        load_tables(tmp_path, NODES, EQUIVALENT_EDGE_LISTS[variant]).edges.tolist()
        == EXPECTED_EDGES
    )


@pytest.mark.parametrize(
    ("edges", "expected"),
    [
        (EDGES + "12,6.5\n", "edges.csv, line 6: id '6.5' is not an integer"),
        ("u,v\n\n12,407\n9,8\n", "line 4: id '8' is not in column user_id of nodes.csv"),
        ("70,71\n" + EDGES, "line 1: id '70' is not in"),
        ("#REF!,12\n" + EDGES, "line 1: id '#REF!' is not in"),
        ("12,\n" + EDGES, "line 1: an edge has an empty endpoint"),
        ("12,407\n9,33,12\n", "line 2: expected 2 cells, found 3"),
        ("12\n407\n", "an edge needs two node ids"),
        ("12,9,33,9,12\n407,33,12,12,9\n", "like a matrix"),
        (FRAME.to_csv(header=False), "may number the rows"),
        ("source,weight\n12,9\n", "an edge needs two node ids"),
        ("u,v,weight\n12,407,1\n9,33,-1\n", "line 3: the weight is negative"),
        ("u,v,weight\n12,407,\n9,33,1\n", "line 2: the weight is negative or not a number"),
        ("u,v,linked\n12,407,True\n9,33,False\n", "line 3: linked is False"),
        ("12,407,1\n9,33,0\n", "Add weight: column 3"),
        ("9,9\n", "no edge between two different nodes"),
    ],
)
def test_rejects_invalid_edge_list(tmp_path, edges, expected):
    assert expected in get_error_message(tmp_path, NODES, edges)


def replace_ids(*ids):
    header, *lines = NODES.splitlines()
    rows = [f"{new_id},{line.partition(',')[2]}" for new_id, line in zip(ids, lines, strict=True)]
    return "\n".join([header, *rows])


def test_long_ids_are_not_rounded(tmp_path):
    nodes = replace_ids(9007199254740993, 9007199254740992, 1043, 2**70)
    edges = f'9007199254740993,9007199254740992\n"1,043",{2**70}\n'
    assert load_tables(tmp_path, nodes, edges).edges.tolist() == [[0, 1], [2, 3]]
    assert "may have been rounded" in get_error_message(
        tmp_path, nodes, "1043,9.007199254740992e+15\n"
    )


def test_exact_id_match_takes_precedence(tmp_path):
    nodes = replace_ids("aB", "Ab", "007", "Zoë Lee")
    assert load_tables(tmp_path, nodes, "Ab\t7\naB\tzoë lee\n").edges.tolist() == [[0, 3], [1, 2]]
    assert "id 'ab' is not in" in get_error_message(tmp_path, nodes, "ab,7\n")


def test_header_resembling_edge_needs_ends(tmp_path):
    nodes, edges = replace_ids("ann", "bob", "cy", "di"), "mentor,pupil\nann,cy\n"
    assert "add ends: [mentor, pupil]" in get_error_message(tmp_path, nodes, edges)
    assert load_tables(tmp_path, nodes, edges, ends=["mentor", "pupil"]).edges.tolist() == [[0, 2]]


def test_default_ids_are_row_numbers(tmp_path):
    keys = {"id": None, "drop": "user_id"}
    assert load_tables(tmp_path, NODES, "0 1\n3 2\n", **keys).edges.tolist() == [[0, 1], [2, 3]]
    assert load_tables(tmp_path, NODES, "0,1\n3,2\n", ends=[0, 1], **keys).edges.tolist() == [
        [2, 3]
    ]
    assert "(0 to 3)" in get_error_message(tmp_path, NODES, "1 2\n3 4\n", **keys)


@pytest.mark.parametrize("seed", range(10))
def test_undirected_edges_match_reference(seed):
    pairs = np.random.default_rng(seed).integers(9, size=(5 * seed, 2))
    assert to_undirected_edges(pairs, 9).tolist() == list_undirected_edges(pairs)


@pytest.mark.parametrize("seed", range(30))
def test_extra_columns_never_change_edges_silently(tmp_path, seed):
    rng = np.random.default_rng(seed)
    columns = {"lender": RANDOM_EDGES.source, "borrower": RANDOM_EDGES.target}
    for name in rng.choice(["amount", "grade", "id", "year"], rng.integers(1, 3), replace=False):
        columns[name] = rng.integers(
            1, rng.choice([6, RANDOM_NODE_COUNT, 10**6]), len(RANDOM_EDGES)
        )
    names = rng.permutation(list(columns)).tolist()
    edges = pd.DataFrame(columns)[names].to_csv(index=False, header=bool(seed % 2))
    ends = [f"column {names.index(name) + 1}" for name in ("lender", "borrower")]
    assert (
        load_tables(tmp_path, RANDOM_NODES, edges, ends=ends).edges.tolist()
        == EXPECTED_RANDOM_EDGES
    )
    try:
        actual = load_tables(tmp_path, RANDOM_NODES, edges).edges.tolist()
    except InputError as error:
        actual = str(error)
    assert actual == EXPECTED_RANDOM_EDGES or "ends: [" in actual


def test_handles_attribute_between_endpoint_columns(tmp_path):
    edges = RANDOM_EDGES.assign(amount=RANDOM_EDGES.index % 5 + 1)[["source", "amount", "target"]]
    named = edges.set_axis(["sender", "amount", "receiver"], axis=1)
    assert load_tables(tmp_path, RANDOM_NODES, named).edges.tolist() == EXPECTED_RANDOM_EDGES
    unknown = edges.set_axis(["lender", "amount", "borrower"], axis=1)
    assert "ends: [lender, borrower]" in get_error_message(tmp_path, RANDOM_NODES, unknown)


def test_weight_key_selects_or_disables_weights(tmp_path):
    edges = "u,v,amount\n12,407,3\n9,33,0\n"
    assert "Add weight: amount" in get_error_message(tmp_path, NODES, edges)
    assert load_tables(tmp_path, NODES, edges, weight="amount").edges.tolist() == [[0, 1]]
    assert load_tables(tmp_path, NODES, edges, weight=False).edges.tolist() == [[0, 1], [2, 3]]


def test_numbered_header_is_ambiguous(tmp_path):
    edges = RANDOM_EDGES.set_axis([0, 1], axis=1)
    assert "Add ends: [0, 1]" in get_error_message(tmp_path, RANDOM_NODES, edges)
    assert (
        load_tables(tmp_path, RANDOM_NODES, edges, ends=[0, 1]).edges.tolist()
        == EXPECTED_RANDOM_EDGES
    )
    symmetric = pd.DataFrame(
        sorted([*EXPECTED_RANDOM_EDGES, *(edge[::-1] for edge in EXPECTED_RANDOM_EDGES)])
    )
    assert "Add ends: [0, 1]" in get_error_message(tmp_path, RANDOM_NODES, symmetric)
    path_graph = [[node, node + 1] for node in range(20)]
    dataset = load_tables(tmp_path, RANDOM_NODES, format_rows(path_graph))
    assert dataset.edges.tolist() == path_graph


@pytest.mark.parametrize("keys", [{}, {"drop": "member"}, {"categorical": "member"}])
def test_permuted_id_column_needs_id_key(tmp_path, keys):
    ids = np.random.default_rng(1).permutation(RANDOM_NODE_COUNT)
    nodes = RANDOM_NODES.drop(columns="user_id").assign(member=ids.astype(float))
    edges = RANDOM_EDGES.map(ids.__getitem__)
    assert "Add id: member" in get_error_message(tmp_path, nodes, edges, id=None, **keys)
    assert load_tables(tmp_path, nodes, edges, id="member").edges.tolist() == EXPECTED_RANDOM_EDGES
    dataset = load_tables(tmp_path, nodes, RANDOM_EDGES, id=False, keep="member")
    assert dataset.edges.tolist() == EXPECTED_RANDOM_EDGES
    assert dataset.feature_names == ("income", "member")


@pytest.mark.parametrize("start", [0, 1, 1000])
def test_row_counter_is_not_a_feature(tmp_path, start):
    nodes = RANDOM_NODES.drop(columns="user_id").assign(member=RANDOM_NODES.user_id + start)
    assert "Add id: member" in get_error_message(tmp_path, nodes, RANDOM_EDGES, id=None)


def test_edges_without_node_zero_may_be_one_based(tmp_path):
    nodes = RANDOM_NODES.drop(columns="user_id")
    edges = RANDOM_EDGES.query("source > 0 and target > 0")
    assert "number the rows from 1" in get_error_message(tmp_path, nodes, edges, id=None)
    dataset = load_tables(tmp_path, nodes, edges, id=False)
    assert dataset.edges.tolist() == list_undirected_edges(edges)
