"""Converts a PyG `Data` object to a dataset."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch_geometric.data import Data

from ray_fair.core.errors import InputError
from ray_fair.data.dataset import TEST, TRAIN, UNKNOWN, VAL, Dataset
from ray_fair.data.graph import to_undirected_edges
from ray_fair.data.leakage import find_label_leaks, format_leaks
from ray_fair.data.tables.limits import MAX_CLASSES

_SPLITS_BY_MASK = {"train_mask": TRAIN, "val_mask": VAL, "test_mask": TEST}


def convert_pyg_data(data: Any) -> Dataset:
    """Convert `data`, whose attributes docs/data.md lists. Features are not scaled.

    Raises:
        InputError: An attribute is missing, invalid or ambiguous, or a feature leaks the label.
    """
    if not isinstance(data, Data):
        raise _make_error(
            f"a {type(data).__name__} is not one `Data` graph. Pass one, as in dataset[0]"
        )
    sensitive_name = "sens" if "sens" in data and "sensitive" not in data else "sensitive"
    for name, content in (("x", "features"), ("edge_index", "edges"), (sensitive_name, "groups")):
        if name not in data:
            raise _make_error(
                f"set data.{name} to the {content}. It has: {', '.join(sorted(data.keys()))}"
            )
    if "sens" in data and not np.array_equal(
        _get_array(data, "sens").ravel(), _get_array(data, sensitive_name).ravel(), equal_nan=True
    ):
        raise _make_error("data.sensitive and data.sens differ. Delete one of them")
    features = _convert_features(data.x)
    node_count = features.shape[0]
    split = _convert_split(data, node_count)
    sensitive, group_names = _convert_categories(data, sensitive_name, "ungrouped", node_count)
    labels, class_names = (
        _convert_categories(data, "y", "unlabelled", node_count, split)
        if "y" in data
        else (np.full(node_count, UNKNOWN), ())
    )
    dataset = Dataset(
        features=features,
        edges=_convert_edges(data, node_count),
        labels=labels,
        sensitive=sensitive,
        class_names=class_names,
        group_names=group_names,
        split=split,
        texts=_convert_texts(data, node_count),
    )
    _check_label_leaks(data, dataset)
    return dataset


def _make_error(message: str) -> InputError:
    return InputError(f"dataset: {message}.")


def _get_array(data: Data, name: str) -> np.ndarray:
    value = data[name]
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).numpy()
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise _make_error(f"data.{name} must contain numbers")
    return array


def _convert_features(value: Any) -> np.ndarray | sparse.csr_array:
    x = torch.as_tensor(value).detach().cpu().float()
    if x.ndim != 2:
        raise _make_error(f"data.x has shape {tuple(x.shape)}. It must be nodes × features")
    if x.layout == torch.strided:
        features = values = x.numpy().copy()
    else:
        x = x.to_sparse_coo().coalesce()
        values = x.values().numpy()
        features = sparse.csr_array((values, tuple(x.indices().numpy())), shape=tuple(x.shape))
    if not np.isfinite(values).all():
        raise _make_error("data.x contains NaN or infinity. Replace those values")
    return features


def _convert_edges(data: Data, node_count: int) -> np.ndarray:
    edge_index = _get_array(data, "edge_index")
    if edge_index.ndim != 2 or len(edge_index) != 2 or not _are_indices(edge_index, node_count):
        raise _make_error(
            f"data.edge_index must be 2 × edges, with integers from 0 to {node_count - 1}"
        )
    return to_undirected_edges(
        edge_index.T[_compute_edge_mask(data, edge_index.shape[1])], node_count
    )


def _compute_edge_mask(data: Data, edge_count: int) -> np.ndarray:
    """Return a mask of shape [edges] that is False for the edges of weight 0."""
    scalar_shapes = ((edge_count,), (edge_count, 1))

    def has_edge_scalars(name: str) -> bool:
        return name in data and tuple(np.shape(data[name])) in scalar_shapes

    # from_networkx stores edge weights as `weight`.
    if "edge_weight" in data or has_edge_scalars("weight"):
        name = "edge_weight" if "edge_weight" in data else "weight"
        weights = _get_array(data, name)
        if weights.shape not in scalar_shapes or not (weights >= 0).all():
            raise _make_error(
                f"data.{name} must have one non-negative number per edge. Remove the other "
                "edges, or delete the attribute to keep every edge"
            )
        return weights.ravel() != 0
    if has_edge_scalars("edge_attr") and (_get_array(data, "edge_attr") <= 0).any():
        raise _make_error(
            "data.edge_attr has values of 0 or less, which may mean that there is no edge. Set "
            "data.edge_weight = data.edge_attr if they are weights, or else delete data.edge_attr"
        )
    return np.ones(edge_count, dtype=bool)


def _are_indices(array: np.ndarray, node_count: int) -> bool:
    return array.dtype.kind in "iu" and bool(((array >= 0) & (array < node_count)).all())


def _convert_categories(
    data: Data, name: str, missing_attribute: str, node_count: int, split: np.ndarray | None = None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Number the values of `data[name]` in ascending order, except NaN and missing values.

    The missing values are listed in `data[missing_attribute]`.
    """
    values = _get_array(data, name).astype(np.float64)
    if values.shape not in ((node_count,), (node_count, 1)):
        raise _make_error(f"data.{name} has shape {values.shape}. It needs one number per node")
    values = values.ravel()
    categories = np.unique(values[~np.isnan(values)])
    negatives = categories[categories < 0]
    if missing_attribute in data:
        categories = np.setdiff1d(categories, _get_array(data, missing_attribute))
    elif len(negatives) and categories.tolist() != [-1, 1]:
        # A negative label that no mask selects can only mean that the node is unlabelled.
        if split is None or (split[values < 0] != UNKNOWN).any():
            negatives_text = ", ".join(f"{value:g}" for value in negatives[:5])
            raise _make_error(
                f"{negatives_text} in data.{name} may be a category or a missing value. Set "
                f"data.{missing_attribute} = [{negatives_text}] if it is missing, or else "
                f"data.{missing_attribute} = []"
            )
        categories = categories[categories >= 0]
    is_integer = np.isfinite(categories) & (categories == categories.round())
    if not 2 <= len(categories) <= MAX_CLASSES or not is_integer.all():
        raise _make_error(
            f"data.{name} must contain from 2 to {MAX_CLASSES:,} distinct integers, and NaN "
            "where it is unknown"
        )
    codes = np.where(np.isin(values, categories), np.searchsorted(categories, values), UNKNOWN)
    return codes, tuple(str(int(value)) for value in categories)


def _convert_split(data: Data, node_count: int) -> np.ndarray | None:
    missing_masks = [name for name in _SPLITS_BY_MASK if name not in data]
    if len(missing_masks) == len(_SPLITS_BY_MASK):
        return None
    if missing_masks:
        raise _make_error(
            f"set data.{missing_masks[0]} too, or delete the masks to use random splits"
        )
    split = np.full(node_count, UNKNOWN)
    for name, code in _SPLITS_BY_MASK.items():
        indices = _get_mask_indices(data, name, node_count)
        if (split[indices] != UNKNOWN).any():
            raise _make_error(f"data.{name} shares nodes with another mask. Make them disjoint")
        split[indices] = code
    return split


def _get_mask_indices(data: Data, name: str, node_count: int) -> np.ndarray:
    mask = _get_array(data, name)
    is_boolean = mask.shape == (node_count,) and np.isin(mask, (0, 1)).all()
    indices = np.flatnonzero(mask) if is_boolean else mask
    if indices.ndim != 1 or not len(indices) or not _are_indices(indices, node_count):
        raise _make_error(
            f"data.{name} must select at least one node, by a boolean per node or by node indices"
        )
    return indices


def _convert_texts(data: Data, node_count: int) -> tuple[str, ...] | None:
    if "text" not in data:
        return None
    if len(data.text) != node_count or not all(isinstance(text, str) for text in data.text):
        raise _make_error("data.text must be a list with one string per node")
    return tuple(" ".join(text.split()) for text in data.text)


def _check_label_leaks(data: Data, dataset: Dataset) -> None:
    kept_indices = _get_array(data, "keep").ravel().tolist() if "keep" in data else []
    if leaks := [leak for leak in find_label_leaks(dataset) if int(leak.name) not in kept_indices]:
        indices = [*kept_indices, *(int(leak.name) for leak in leaks)]
        raise _make_error(
            f"data.x leaks the label: {format_leaks(leaks, 'feature')}. Remove it from "
            f"data.x, or set data.keep = {indices} to keep it"
        )
