"""A prepared dataset, and its serialization as NumPy arrays."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from ray_fair.core.dataset_stats import DatasetStats
from ray_fair.core.stages import Arrays

UNKNOWN = -1
TRAIN, VAL, TEST = range(3)


@dataclass(frozen=True, kw_only=True, eq=False)
class Dataset:
    features: np.ndarray | sparse.csr_array
    """Nodes × features, float32, already scaled."""
    edges: np.ndarray
    """Edges × 2, int64: each undirected edge once as u < v, sorted, with no self-loop."""
    labels: np.ndarray
    """A class per node, int64, or UNKNOWN. With two classes, 1 is the favourable one."""
    sensitive: np.ndarray
    """A group per node, int64, or UNKNOWN."""
    class_names: tuple[str, ...]
    group_names: tuple[str, ...]
    split: np.ndarray | None = None
    """The predefined split, if there is one: TRAIN, VAL, TEST or UNKNOWN per node."""
    texts: tuple[str, ...] | None = None

    @property
    def stats(self) -> DatasetStats:
        """The counts of nodes, edges, features, classes and groups."""

        def count_per_group(mask: np.ndarray) -> tuple[int, ...]:
            groups = self.sensitive[mask & (self.sensitive != UNKNOWN)]
            return tuple(np.bincount(groups, minlength=len(self.group_names)).tolist())

        is_labelled = self.labels != UNKNOWN
        return DatasetStats(
            nodes=len(self.labels),
            edges=len(self.edges),
            features=self.features.shape[1],
            classes=len(self.class_names),
            group_sizes=count_per_group(np.ones_like(is_labelled)),
            labelled=int(is_labelled.sum()),
            labelled_per_group=count_per_group(is_labelled),
            has_split=self.split is not None,
            has_text=self.texts is not None,
            tokens=sum(text.count(" ") + 1 for text in self.texts or ()),
            nonzero_features=None if isinstance(self.features, np.ndarray) else self.features.nnz,
        )

    @property
    def checksum(self) -> str:
        """The SHA-256 of the content, which does not depend on the file format."""
        hasher = hashlib.sha256()
        casefolded = replace(
            self,
            class_names=tuple(name.casefold() for name in self.class_names),
            group_names=tuple(name.casefold() for name in self.group_names),
        )
        for name, array in sorted(casefolded.to_arrays().items()):
            hasher.update(f"{name} {array.dtype} {array.shape}".encode())
            hasher.update(np.ascontiguousarray(array).data)
        return hasher.hexdigest()

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Serialize the dataset. Strings are stored as JSON bytes, so no pickle is needed."""
        strings = {"classes": self.class_names, "groups": self.group_names, "texts": self.texts}
        arrays = {
            "edges": self.edges,
            "labels": self.labels,
            "sensitive": self.sensitive,
            "words": np.frombuffer(json.dumps(strings).encode(), dtype=np.uint8),
        }
        if isinstance(self.features, np.ndarray):
            arrays["features"] = self.features
        else:
            arrays["feature_values"] = self.features.data
            arrays["feature_columns"] = self.features.indices
            arrays["feature_row_starts"] = self.features.indptr
            arrays["feature_shape"] = np.array(self.features.shape)
        if self.split is not None:
            arrays["split"] = self.split
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Deserialize `arrays`, the output of `to_arrays`."""
        strings = json.loads(arrays["words"].tobytes())
        if "features" in arrays:
            features = arrays["features"]
        else:
            csr_arrays = (
                arrays[f"feature_{suffix}"] for suffix in ("values", "columns", "row_starts")
            )
            features = sparse.csr_array(tuple(csr_arrays), shape=tuple(arrays["feature_shape"]))
        return cls(
            features=features,
            edges=arrays["edges"],
            labels=arrays["labels"],
            sensitive=arrays["sensitive"],
            class_names=tuple(strings["classes"]),
            group_names=tuple(strings["groups"]),
            split=arrays.get("split"),
            texts=None if strings["texts"] is None else tuple(strings["texts"]),
        )
