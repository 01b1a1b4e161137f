"""Device buffers for each epoch's outputs, and the weight snapshots that selection may need."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

type RunEpoch = tuple[int, int]
"""A run's index in its batch, and a zero-based epoch."""


class EpochBuffer:
    """Stores named tensors for `capacity` epochs. `index`, the current epoch, is on the device."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.tensors: dict[str, Tensor] = {}
        self.index = torch.zeros(1, dtype=torch.int64, device=device)

    def write(self, name: str, values: Tensor) -> None:
        """Copy `values` into row `index` of `tensors[name]`, which is allocated on first use."""
        if name not in self.tensors:
            self.tensors[name] = values.new_empty(self.capacity, *values.shape)
        self.tensors[name].index_copy_(0, self.index, values.detach()[None])


class SnapshotArchive:
    """The flattened module state of some (run, epoch) pairs, with one row per entry of `keys`."""

    def __init__(self) -> None:
        self.keys: list[RunEpoch] = []
        self.tensors: dict[str, Tensor] = {}

    def update(self, keys: set[RunEpoch], buffered: Mapping[str, Tensor], first_epoch: int) -> None:
        """Retain exactly the snapshots `keys`.

        Args:
            keys: Pairs that are already archived, or whose epoch is in `buffered`.
            buffered: The state of the latest epochs, by name, with shape (epochs, runs, size).
            first_epoch: The epoch of row 0 in `buffered`.
        """
        kept_rows = [row for row, key in enumerate(self.keys) if key in keys]
        added_keys = sorted(keys.difference(self.keys))
        if not buffered or (not added_keys and len(kept_rows) == len(self.keys)):
            return
        first_values = next(iter(buffered.values()))
        added_rows = [
            (epoch - first_epoch) * first_values.shape[1] + run for run, epoch in added_keys
        ]
        kept_indices, added_indices = (
            _to_index_tensor(rows, first_values) for rows in (kept_rows, added_rows)
        )
        for name, values in buffered.items():
            flat = values.flatten(0, 1)
            archived = self.tensors.get(name, flat)
            self.tensors[name] = torch.cat([archived[kept_indices], flat[added_indices]])
        self.keys = [self.keys[row] for row in kept_rows] + added_keys

    def restore(
        self, keys: Sequence[RunEpoch], state: Mapping[str, Tensor], run_count: int
    ) -> None:
        """Copy the snapshots `keys`, at most one per run, into `state` of `run_count` runs."""
        if not keys:
            return
        for name, tensor in state.items():
            rows = self.tensors[name][
                _to_index_tensor([self.keys.index(key) for key in keys], tensor)
            ]
            runs = _to_index_tensor([run for run, _ in keys], tensor)
            restored = tensor.reshape(run_count, -1).index_copy(0, runs, rows)
            tensor.copy_(restored.view(tensor.shape))


def _to_index_tensor(rows: Sequence[int], reference: Tensor) -> Tensor:
    return torch.as_tensor(np.array(rows, np.int64), device=reference.device)
