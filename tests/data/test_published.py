import json
import shutil

import numpy as np
import pytest
from scipy import sparse

from ray_fair.core.errors import InputError
from ray_fair.core.paths import compute_file_sha256
from ray_fair.data.datasets.citations import read_pubmed
from ray_fair.data.datasets.dblp import read_dblp
from ray_fair.data.datasets.pokec import read_pokec
from ray_fair.data.published import PUBLISHED_DATASETS
from ray_fair.data.sources import load_dataset
from ray_fair.data.summary import summarize_dataset
from tests.harness import require_real_data


def load_real_dataset(name, **options):
    require_real_data(name)
    return load_dataset(name, **options)


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return {name: directory / name for name in contents}


@pytest.mark.parametrize(
    ("name", "class_sizes"), [("german", [300, 700]), ("nba", [154, 159]), ("dblp", [2203, 993])]
)
def test_class_sizes_match_published_counts(name, class_sizes):
    labels = load_real_dataset(name).labels
    assert np.bincount(labels[labels >= 0]).tolist() == class_sizes


@pytest.mark.parametrize(
    "name", ["german", "bail", "nba", "cora", "citeseer", "pokec_z", "pokec_n"]
)
def test_sha256_matches_published_files(name):
    directory = require_real_data(name) / name
    for file in PUBLISHED_DATASETS[name].files:
        assert compute_file_sha256(directory / file.name) == file.sha256


def test_strict_protocol_drops_leaking_bail_column():
    strict, paper = load_real_dataset("bail"), load_real_dataset("bail", protocol="paper")
    assert set(paper.feature_names) - set(strict.feature_names) == {"TIME"}
    assert summarize_dataset(paper)["gives the label away"].startswith("column TIME")
    assert "gives the label away" not in summarize_dataset(strict)
    assert np.array_equal(strict.features[:, 0] > 0, strict.sensitive)


def test_dblp_has_four_areas_and_sparse_counts():
    dataset = load_real_dataset("dblp", task="areas")
    assert np.bincount(dataset.labels + 1).tolist() == [16915, 993, 634, 784, 785]
    assert dataset.stats.labelled_per_group == (1496, 332)
    assert isinstance(dataset.features, sparse.csr_array)
    assert np.array_equal(dataset.features.data, dataset.features.data.round())


def test_cora_joins_texts_by_paper():
    dataset = load_real_dataset("cora")
    assert "The Evolutionary Cost of Learning" in dataset.texts[1]
    keyword_mask = ["genetic" in text.lower() for text in dataset.texts]
    assert (
        dataset.class_names[np.bincount(dataset.labels[keyword_mask]).argmax()]
        == "Genetic_Algorithms"
    )


@pytest.mark.parametrize(("name", "intra_topic_edge_count"), [("cora", 4275), ("citeseer", 3142)])
def test_citation_graph_has_expected_homophily(name, intra_topic_edge_count):
    dataset = load_real_dataset(name)
    assert np.array_equal(dataset.labels, dataset.sensitive)
    assert np.equal(*dataset.labels[dataset.edges].T).sum() == intra_topic_edge_count
    assert isinstance(dataset.features, sparse.csr_array)


@pytest.mark.parametrize(
    ("name", "counts"), [("pokec_z", (3219, 4030, 276, 502)), ("pokec_n", (3341, 274, 265, 414))]
)
def test_rejects_truncated_pokec(name, counts, tmp_path, monkeypatch):
    sample = require_real_data("pokec_sample") / "pokec_sample"
    stats = read_pokec(
        {file.name: sample / file.name for file in PUBLISHED_DATASETS[name].files}, text=False
    ).stats
    assert (stats.nodes, stats.edges, stats.features, stats.labelled) == counts
    shutil.copytree(sample, tmp_path / name, copy_function=shutil.copyfile)
    monkeypatch.setenv("RAY_FAIR_DATA", str(tmp_path))
    with pytest.raises(
        InputError, match=f"nodes: {counts[0]}, not {PUBLISHED_DATASETS[name].node_count}"
    ):
        load_dataset(name)


def test_pokec_binarizes_labels_and_formats_profiles(tmp_path):
    table = (
        "user_id,public,gender,region,AGE,I_am_working_in_field,pets_indicator,mam psa\n"
        "8,1,1.0,0,26.0,-1,1,1\n3,0,0.0,1,0.0,0,0,0\n5,1,0.0,1,31.0,3,1,0\n6,1,0.0,0,9.0,1,0,0\n"
    )
    file_paths = write_files(tmp_path, {"region_job.csv": table, "links.txt": "8\t5\n"})
    dataset = read_pokec(file_paths, text=True)
    assert dataset.labels.tolist() == [-1, 0, 1, 1]
    assert dataset.features[0].tolist() == [1, 1, 26, 1, 1]
    assert dataset.texts[:2] == (
        "public: 1; gender: 1; AGE: 26; pets indicator; mam psa",
        "public: 0; gender: 0; AGE: 0",
    )
    assert read_pokec(file_paths, text=False).texts is None


def test_dblp_keeps_largest_component_with_non_utf8_names(tmp_path):
    table = (
        'index,name,gender,label\r\n1,Alone,m,3\r\n2,"Müller, Jr.",f,1\r\n'
        '3,Zoë "Z" Lee,none,0\r\n4,O\'Neil,m,2\r\n'
    )
    edges = "2.0e+00 3.0e+00\r\n4.0e+00 3.0e+00\r\n"
    file_paths = write_files(
        tmp_path, {"dblp.csv": table.encode("latin-1"), "dblp_relationship.txt": edges}
    )
    file_paths["dblp_csr_emb.npz"] = tmp_path / "counts.npz"
    sparse.save_npz(file_paths["dblp_csr_emb.npz"], sparse.csr_matrix([[1], [2], [0], [4]]))
    dataset = read_dblp(file_paths, "binary")
    assert dataset.labels.tolist() == [1, -1, 0]
    assert dataset.sensitive.tolist() == [1, -1, 0]
    assert dataset.edges.tolist() == [[0, 1], [1, 2]]
    assert dataset.features.toarray().tolist() == [[2], [0], [4]]


def test_pubmed_joins_texts_by_pmid(tmp_path):
    records = [
        {"PMID": "30", "TI": "C", "AB": "c"},
        {"id": "?"},
        {"PMID": "10", "TI": "A", "AB": "a"},
    ]
    contents = {
        "Pubmed-Diabetes.NODE.paper.tab": "NODE\tpaper\n"
        "cat=1,2,3:label\tnumeric:w-rat:0.0\tnumeric:w-cell:0.0\tstring:summary\n"
        "10\tlabel=3\tw-cell=0.5\tw-rat=0.25\tsummary=w-cell,w-rat\n"
        "17874530\tlabel=1\tw-cell=0.125\tsummary=w-cell\n"
        "30\tlabel=2\tw-rat=1.0\tsummary=w-rat\n",
        "Pubmed-Diabetes.DIRECTED.cites.tab": "DIRECTED\tcites\nNO_FEATURES\n"
        "1\tpaper:30\t|\tpaper:10\n2\tpaper:10\t|\tpaper:30\n3\tpaper:17874530\t|\tpaper:30\n",
        "pubmed.json": json.dumps(records),
    }
    dataset = read_pubmed(write_files(tmp_path, contents))
    assert dataset.features.toarray().tolist() == [[0.25, 0.5], [0, 0.125], [1, 0]]
    assert dataset.labels.tolist() == [2, 0, 1]
    assert dataset.edges.tolist() == [[0, 2], [1, 2]]
    assert dataset.texts[::2] == ("Title: A Abstract: a", "Title: C Abstract: c")
    assert dataset.texts[1]


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("german", "6923e337b2badfc8"),
        ("bail", "7ad8f2d6b25647e9"),
        ("nba", "724dffa35b9cf391"),
        ("dblp", "fac2303ba44bd5a2"),
        ("cora", "3bb1412a3c37ddc5"),
        ("citeseer", "de65de412b416c8a"),
    ],
)
def test_content_checksum_matches_snapshot(name, prefix):
    assert load_real_dataset(name).checksum.startswith(prefix)
