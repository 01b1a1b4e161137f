"""The curves and checkpoints of running computations, saved in the store."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from ray_fair.core.errors import StoreError
from ray_fair.core.results import select_finite_metrics
from ray_fair.core.stages import Arrays, StageContext, compute_digest
from ray_fair.storage.store import Store

_CURVE_UPDATE_INTERVAL_SECONDS = 3
_CURVES_ARRAY, _SECONDS_ARRAY = "ray_fair.curves", "ray_fair.seconds"


class StoredContext(StageContext):
    """The context of one stage or one pack. Only the writer, rank 0, changes the store."""

    def __init__(self, device: str, store: Store, key: str, *, is_writer: bool = True) -> None:
        super().__init__(device)
        self._files, self._key, self._is_writer = store.files, key, is_writer
        self._curves_written_at, self._started_at = 0.0, time.time()
        self._resumed_seconds = 0.0
        self._written_files: set[str] = set()
        self.curves: dict[str, list[tuple[int, float]]] = {}

    @property
    def elapsed_seconds(self) -> float:
        """The computation time so far, including that before the loaded checkpoints."""
        return self._resumed_seconds + time.time() - self._started_at

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in select_finite_metrics(metrics).items():
            self.curves.setdefault(name, []).append((int(step), value))
        is_due = time.time() - self._curves_written_at > _CURVE_UPDATE_INTERVAL_SECONDS
        if self._is_writer and is_due:
            name = f"stages/{self._key}.curves.json"
            # The final result contains the curves too, so a failed update is not fatal.
            with suppress(StoreError):
                self._files.write_json(name, self.curves)
                self._written_files.add(name)
            self._curves_written_at = time.time()

    def create_part_context(self, part_index: int, *, is_last: bool) -> StageContext:
        return _PartContext(self, (part_index,), is_last=is_last)

    def save_checkpoint(self, state: Arrays, part_numbers: Sequence[int] = ()) -> None:
        if self._is_writer:
            name = self._get_checkpoint_name(part_numbers)
            curves = np.frombuffer(json.dumps(self.curves).encode(), dtype=np.uint8)
            seconds = np.array(self.elapsed_seconds)
            self._files.write_arrays(
                name, {**state, _CURVES_ARRAY: curves, _SECONDS_ARRAY: seconds}
            )
            self._written_files.add(name)

    def load_checkpoint(self, part_numbers: Sequence[int] = ()) -> Arrays | None:
        name = self._get_checkpoint_name(part_numbers)
        state = self._files.read_arrays(name)
        if self._files.is_remote and self._is_writer:
            self._files.evict_from_cache(name)
        if state is not None:
            self.curves = json.loads(state.pop(_CURVES_ARRAY).tobytes())
            # A checkpoint records the total time up to it, not only the time of its part.
            self._resumed_seconds = max(self._resumed_seconds, float(state.pop(_SECONDS_ARRAY, 0)))
            self._written_files.add(name)
        return state

    def remove_checkpoints(self) -> None:
        """Remove the checkpoints of this context and of its parts, and its live curves."""
        if self._is_writer:
            for name in self._written_files:
                self._files.remove_file(name)

    def _get_checkpoint_name(self, part_numbers: Sequence[int]) -> str:
        # A generator's state cannot be restored on another kind of device.
        key = compute_digest([self._key, self.device, *part_numbers]) if part_numbers else self._key
        return f"stages/{key}.checkpoint.npz"


class _PartContext(StageContext):
    def __init__(self, root: StoredContext, numbers: Sequence[int], *, is_last: bool) -> None:
        super().__init__(root.device)
        self._root, self._numbers, self.is_last = root, numbers, is_last

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._root.log(step, metrics)

    def create_part_context(self, part_index: int, *, is_last: bool) -> StageContext:
        return _PartContext(
            self._root, (*self._numbers, part_index), is_last=is_last and self.is_last
        )

    def save_checkpoint(self, state: Arrays) -> None:
        self._root.save_checkpoint(state, self._numbers)

    def load_checkpoint(self) -> Arrays | None:
        return self._root.load_checkpoint(self._numbers)
