"""The statistics that `ray-fair data` prints."""

import numpy as np

from ray_fair.data.dataset import UNKNOWN, Dataset
from ray_fair.data.leakage import find_label_leaks, format_leaks

_MAX_LISTED_CATEGORY_COUNT = 12


def summarize_dataset(dataset: Dataset) -> dict[str, str]:
    """Return the counts, homophily and label leaks of `dataset`, as text by heading."""
    stats = dataset.stats
    degrees = np.bincount(dataset.edges.ravel(), minlength=stats.nodes)
    summary = {
        "nodes": f"{stats.nodes:,} ({np.count_nonzero(degrees == 0):,} isolated)",
        "edges": f"{stats.edges:,} (mean degree {degrees.mean():.1f}, largest {degrees.max():,})",
        "features": f"{stats.features:,}",
        "labelled": f"{stats.labelled:,} ({sum(stats.labelled_per_group):,} with a known group)",
        "classes": _format_counts(dataset.labels, dataset.class_names, "unlabelled"),
        "groups": _format_counts(dataset.sensitive, dataset.group_names, "unknown"),
        "class homophily": _format_homophily(dataset.labels, dataset.edges),
        "group homophily": _format_homophily(dataset.sensitive, dataset.edges),
    }
    if dataset.split is not None:
        summary["split"] = _format_counts(dataset.split, ("train", "val", "test"), "unused")
    if dataset.texts is not None:
        summary["text"] = f"about {stats.tokens / stats.nodes:.0f} words per node"
    if leaks := find_label_leaks(dataset):
        noun = "column" if hasattr(dataset, "source_columns") else "feature"
        summary["gives the label away"] = format_leaks(leaks, noun)
    return summary


def _format_counts(codes: np.ndarray, names: tuple[str, ...], unknown_name: str) -> str:
    unknown_count, *counts = np.bincount(codes - UNKNOWN, minlength=len(names) + 1).tolist()
    entries = [f"{name}: {count:,}" for name, count in zip(names, counts, strict=True)]
    if len(entries) > _MAX_LISTED_CATEGORY_COUNT:
        entries[_MAX_LISTED_CATEGORY_COUNT:] = [f"{len(entries) - _MAX_LISTED_CATEGORY_COUNT} more"]
    if unknown_count:
        entries.append(f"{unknown_name}: {unknown_count:,}")
    return "; ".join(entries)


def _format_homophily(codes: np.ndarray, edges: np.ndarray) -> str:
    """Format the fraction of edges with equal codes, among those with two known endpoints."""
    pairs = codes[edges]
    pairs = pairs[(pairs != UNKNOWN).all(axis=1)]
    if not len(pairs):
        return "undefined: no edge has two known endpoints"
    expected_homophily = np.square(np.bincount(pairs.ravel()) / pairs.size).sum()
    return (
        f"{np.mean(pairs[:, 0] == pairs[:, 1]):.1%} of edges ({expected_homophily:.1%} by chance)"
    )
