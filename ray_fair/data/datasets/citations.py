"""Cora, CiteSeer and PubMed with their texts. A paper's topic is both its class and its group."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy import sparse

from ray_fair.data.dataset import Dataset
from ray_fair.data.graph import to_undirected_edges

_PLACEHOLDER_TEXT = "Title: Unknown Abstract: Unknown"


def read_cora(paths: Mapping[str, Path]) -> Dataset:
    """Read Cora with bag-of-words features and FairTAG's texts."""
    # The texts are keyed by node, and cora.content lists the papers in another order.
    node_by_paper = json.loads(paths["map.json"].read_bytes())
    text_by_node = json.loads(paths["text.json"].read_bytes())
    papers = sorted(node_by_paper, key=node_by_paper.get)
    features, topics = _read_content(paths["cora.content"], papers)
    texts = [text_by_node[str(node_by_paper[paper])] for paper in papers]
    return _build_dataset(
        papers, features, topics, texts, map(str.split, _read_lines(paths["cora.cites"]))
    )


def read_citeseer(paths: Mapping[str, Path]) -> Dataset:
    """Read the CiteSeer papers that have a text, with bag-of-words features."""
    lines = _read_lines(paths["citeseer_texts.txt"])
    papers, texts, topics = lines[0::3], lines[1::3], lines[2::3]
    features, _ = _read_content(paths["citeseer.content"], papers)
    return _build_dataset(
        papers, features, topics, texts, map(str.split, _read_lines(paths["citeseer.cites"]))
    )


def read_pubmed(paths: Mapping[str, Path]) -> Dataset:
    """Read PubMed with TF-IDF features. Texts are joined by PMID."""
    _, header, *lines = _read_lines(paths["Pubmed-Diabetes.NODE.paper.tab"])
    vocabulary = [
        field.split(":")[1] for field in header.split("\t") if field.startswith("numeric:")
    ]
    column_by_word = {word: column for column, word in enumerate(vocabulary)}
    papers, topics, columns, row_starts = [], [], [], [0]
    weights: list[float] = []
    for line in lines:
        paper, *fields = line.split("\t")
        values = dict(field.split("=", 1) for field in fields)
        values.pop("summary", None)
        papers.append(paper)
        topics.append(values.pop("label"))
        columns += [column_by_word[word] for word in values]
        weights += map(float, values.values())
        row_starts.append(len(columns))
    features = sparse.csr_array(
        (weights, columns, row_starts), shape=(len(papers), len(vocabulary)), dtype=np.float32
    )
    text_by_paper = {
        str(record["PMID"]): f"Title: {record.get('TI', '')} Abstract: {record.get('AB', '')}"
        for record in json.loads(paths["pubmed.json"].read_bytes())
        if "PMID" in record
    }
    # The published file lacks the record of one paper, 17874530.
    if (missing_count := sum(paper not in text_by_paper for paper in papers)) > 1:
        raise ValueError(f"pubmed.json has no record of {missing_count:,} papers")
    texts = [text_by_paper.get(paper, _PLACEHOLDER_TEXT) for paper in papers]
    citation_lines = _read_lines(paths["Pubmed-Diabetes.DIRECTED.cites.tab"])[2:]
    pairs = (line.replace("paper:", "").split("\t")[1::2] for line in citation_lines)
    return _build_dataset(papers, features.sorted_indices(), topics, texts, pairs)


def _read_lines(path: Path) -> list[str]:
    # str.splitlines would also break at characters that occur inside abstracts.
    return [line.strip() for line in path.read_text(encoding="utf-8-sig").strip().split("\n")]


def _read_content(path: Path, papers: Sequence[str]) -> tuple[sparse.csr_array, list[str]]:
    """Return the features and topics of `papers`, from lines of an id, 0/1 flags and a topic."""
    fields_by_paper = dict(line.split("\t", 1) for line in _read_lines(path))
    flags, topics = zip(*(fields_by_paper[paper].rsplit("\t", 1) for paper in papers), strict=True)
    digits = np.stack([np.frombuffer(row.encode(), dtype=np.uint8)[::2] for row in flags])
    if digits.min() < ord("0") or digits.max() > ord("1"):
        raise ValueError(f"{path.name} has a word flag that is neither 0 nor 1")
    return sparse.csr_array(digits == ord("1"), dtype=np.float32), list(topics)


def _build_dataset(
    papers: Sequence[str],
    features: sparse.csr_array,
    topics: Sequence[str],
    texts: Sequence[str],
    citations: Iterable[list[str]],
) -> Dataset:
    """Return the graph of `papers`, without the `citations` that refer to other papers."""
    node_by_paper = {paper: index for index, paper in enumerate(papers)}
    pairs = [
        (node_by_paper[source], node_by_paper[target])
        for source, target in citations
        if source in node_by_paper and target in node_by_paper
    ]
    names, classes = np.unique(topics, return_inverse=True)
    return Dataset(
        features=features,
        edges=to_undirected_edges(np.array(pairs).reshape(-1, 2), len(papers)),
        labels=classes,
        sensitive=classes.copy(),
        class_names=tuple(names.tolist()),
        group_names=tuple(names.tolist()),
        texts=tuple(texts),
    )
