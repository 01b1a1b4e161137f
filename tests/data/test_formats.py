import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pytest
import scipy.io
from scipy import sparse

from ray_fair.data.tables import limits
from tests.data.factories import (
    EDGES,
    EXPECTED_EDGES,
    NODES,
    get_error_message,
    load_tables,
    make_random_tables,
)

NODE_FRAME = pd.read_csv(io.StringIO(NODES))
EDGE_FRAME = pd.read_csv(io.StringIO(EDGES), names=["source", "target"])
# The entry (1, 2) is an explicit zero.
ADJACENCY = sparse.coo_array(([1, 0.5, 2, 0], ([0, 3, 2, 1], [1, 0, 3, 2])), shape=(4, 4))


def serialize_value(save, *values, **options):
    buffer = io.BytesIO()
    save(buffer, *values, **options)
    return buffer.getvalue()


def make_zip(contents):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_tar():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("edges.csv"))
    return buffer.getvalue()


def make_workbook(frames_by_sheet, **options):
    buffer = io.BytesIO()
    with pd.ExcelWriter(buffer, engine="openpyxl") as writer:
        for sheet, frame in frames_by_sheet.items():
            frame.to_excel(writer, sheet_name=sheet, index=False, **options)
    return buffer.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": lambda content: make_zip({"a/": "", "a/b.csv": content, "__MACOSX/a/._b.csv": "x"}),
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_reads_compressed_tables(tmp_path, suffix):
    tables = [COMPRESSORS[suffix](text.encode()) for text in (NODES, EDGES)]
    names = (f"nodes.csv.{suffix}", f"edges.{suffix}")
    assert load_tables(tmp_path, *tables, names=names).checksum == load_tables(tmp_path).checksum


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_rejects_truncated_archive(tmp_path, suffix):
    edges = COMPRESSORS[suffix](EDGES.encode())[:-9]
    assert "edges.csv cannot be read" in get_error_message(tmp_path, NODES, edges)


@pytest.mark.parametrize("suffix", [*COMPRESSORS, "xlsx", "npz", "parquet"])
def test_size_limit_applies_after_decompression(tmp_path, monkeypatch, suffix):
    if suffix == "xlsx":
        edges = make_workbook({"a": pd.concat([EDGE_FRAME] * 200)})
    elif suffix == "npz":
        edges = serialize_value(np.savez_compressed, data=np.zeros(10_000))
    elif suffix == "parquet":
        edges = EDGE_FRAME.assign(note="a" * 40_000).to_parquet(compression="gzip")
    else:
        edges = COMPRESSORS[suffix](EDGES.encode() * 2_000)
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 30_000)
    assert len(edges) < 30_000
    assert "30,000 bytes" in get_error_message(tmp_path, NODES, edges)


@pytest.mark.parametrize("options", [{}, {"startrow": 2, "startcol": 1}])
def test_reads_workbooks(tmp_path, options):
    nodes = make_workbook({"Blank": pd.DataFrame(), "People": NODE_FRAME}, **options)
    edges = make_workbook({"Links": EDGE_FRAME}, header=False, **options)
    dataset = load_tables(tmp_path, nodes, edges, names=("nodes.xlsx", "edges.xlsx"))
    assert dataset.checksum == load_tables(tmp_path).checksum


def test_workbook_with_several_sheets_needs_sheet_name(tmp_path):
    workbook = make_workbook({"Nodes": NODE_FRAME, "Links": EDGE_FRAME})
    tables = (workbook, workbook, ("graph.xlsx", "graph.xlsx"))
    assert "Set edges_sheet" in get_error_message(tmp_path, *tables)
    assert "Did you mean Links?" in get_error_message(tmp_path, *tables, edges_sheet="link")
    dataset = load_tables(tmp_path, *tables, edges_sheet="links")
    assert dataset.checksum == load_tables(tmp_path).checksum


def test_workbook_errors_name_the_row(tmp_path, monkeypatch):
    nodes = make_workbook({"a": NODE_FRAME.assign(age=[1, "forty", 2, 3])}, startrow=2)
    assert "line 5: 'forty'" in get_error_message(tmp_path, nodes)
    monkeypatch.setattr(limits, "MAX_DENSE_CELLS", 20)
    assert "over 20 cells" in get_error_message(tmp_path, nodes)


MATRICES = {
    "coo.npz": serialize_value(sparse.save_npz, ADJACENCY),
    "csr.npz": serialize_value(sparse.save_npz, sparse.csr_matrix(ADJACENCY)),
    "boolean.npz": serialize_value(sparse.save_npz, ADJACENCY.tocsc().astype(bool)),
    "general.mtx": serialize_value(scipy.io.mmwrite, ADJACENCY),
    "symmetric.mtx": serialize_value(scipy.io.mmwrite, ADJACENCY + ADJACENCY.T),
    "dense.mtx": serialize_value(scipy.io.mmwrite, ADJACENCY.toarray()),
    "pattern.mtx.gz": gzip.compress(
        b"%%MatrixMarket matrix coordinate pattern symmetric\n4 4 3\n2 1\n4 1\n4 3"
    ),
}


@pytest.mark.parametrize("name", MATRICES)
def test_reads_adjacency_matrix(tmp_path, name):
    dataset = load_tables(tmp_path, NODES, MATRICES[name], names=("nodes.csv", name))
    assert dataset.edges.tolist() == EXPECTED_EDGES


def test_matrix_with_permuted_ids_is_ambiguous(tmp_path):
    nodes = NODE_FRAME.assign(user_id=[2, 0, 3, 1])
    assert "sort the node table" in get_error_message(tmp_path, nodes, MATRICES["csr.npz"])
    dataset = load_tables(tmp_path, nodes, MATRICES["csr.npz"], id=False, drop="user_id")
    assert dataset.edges.tolist() == EXPECTED_EDGES


def test_negative_matrix_entries_need_weight_false(tmp_path):
    edges = serialize_value(sparse.save_npz, -ADJACENCY)
    assert "weight: false" in get_error_message(tmp_path, NODES, edges)
    assert load_tables(tmp_path, NODES, edges, weight=False).edges.tolist() == EXPECTED_EDGES


_CSR_ARRAYS = {"format": "csr", "shape": (4, 4), "indptr": [0, 1, 1, 1, 1]}
INVALID_FILES = {
    "wide.npz": (serialize_value(sparse.save_npz, sparse.eye_array(4, 5)), "has shape (4, 5)"),
    "arrays.npz": (serialize_value(np.savez, edge_index=[[0], [1]]), "NumPy arrays edge_index"),
    "pickled.npz": (
        serialize_value(np.savez, **_CSR_ARRAYS, indices=[1], data=np.array([{}])),
        "allow_pickle=False",
    ),
    "bounds.npz": (
        serialize_value(np.savez, **_CSR_ARRAYS, indices=[99], data=[1]),
        "cannot be read as SciPy .npz",
    ),
    "no_banner.mtx": (b"4 4 1\n1 2 1\n", "cannot be read as Matrix Market"),
    "short.mtx": (MATRICES["general.mtx"][:-12], "cannot be read as Matrix Market"),
    "two.zip": (make_zip({"a.csv": EDGES, "b.csv": EDGES}), "2 files (a.csv, b.csv)"),
    "corrupt.xlsx": (make_zip({"xl/workbook.xml": "<"}), "cannot be read as a workbook"),
    "matlab.csv": (serialize_value(scipy.io.savemat, {"A": np.eye(4)}), "format MATLAB .mat"),
    "edges.npy": (serialize_value(np.save, np.eye(4)), "format NumPy .npy"),
    "edges.bin": (pickle.dumps([(12, 407)]), "format Python pickle"),
    "edges.pt": (make_zip({"edges/data.pkl": "", "edges/version": ""}), "format PyTorch"),
    "edges.tar.gz": (make_tar(), "format tar"),
    "edges.txt": (b'[{"source": 12, "target": 407}]', "format JSON"),
    "edges.gml.gz": (gzip.compress(b"graph [\n]"), "format GML"),
    "edges.graphml": (b'<?xml version="1.0"?>\n<graphml/>', "format GraphML"),
    "edges.dat": (bytes(range(128)), "NUL bytes"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_error_names_format_or_defect(tmp_path, name):
    content, expected = INVALID_FILES[name]
    assert expected in get_error_message(tmp_path, NODES, content, names=("nodes.csv", name))


def test_rejects_matrix_as_node_table(tmp_path):
    assert "supported only for edges" in get_error_message(tmp_path, MATRICES["csr.npz"])


@pytest.mark.parametrize("name", ["PAR1", "FEA1", "BZh1"])
def test_column_name_is_not_a_file_signature(tmp_path, name):
    nodes, edges = make_random_tables()
    nodes = nodes.rename(columns={"user_id": name})
    assert load_tables(tmp_path, nodes, edges, id=name).feature_names == ("income",)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding_key_decodes_both_tables(tmp_path, encoding):
    tables = [text.encode(encoding) for text in (NODES.replace("Female", "Fémale"), EDGES)]
    assert "set encoding" in get_error_message(tmp_path, *tables)
    assert load_tables(tmp_path, *tables, encoding=encoding).group_names == ("Fémale", "Male")
