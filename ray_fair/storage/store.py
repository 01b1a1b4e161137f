"""Stage outputs and run results, by key. `docs/architecture.md` describes the layout."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from ray_fair.core.errors import RunError, StoreError
from ray_fair.core.results import Curves, Result
from ray_fair.core.stages import Stage, StageOutput
from ray_fair.plugins.dependencies import is_current
from ray_fair.storage.filesystem import StoreFiles

MAX_SMALL_WEIGHTS_BYTES = 32 * 2**20
"""Weights up to this many bytes, such as a LoRA adapter, are always kept."""
_MAX_CONCURRENT_READS = 16


class Store:
    """Any method may raise `StoreError` if the disk or bucket fails.

    Args:
        location: A directory, or the URI of a bucket.
        home: The directory below which files from a bucket are cached.
    """

    def __init__(self, location: str, home: Path | None = None) -> None:
        self.location = location
        self.files = StoreFiles(location, home)

    def save_stage(self, stage: Stage, output: StageOutput, result: Result) -> None:
        """Save a stage unless it is already stored, and remove its checkpoint and live curves."""
        # If another sweep finished it first, runs may have read that version already.
        if not self.has_stage(stage):
            if (previous := self.read_stage_result(stage.key)) and previous.inputs != result.inputs:
                # No reader may attribute the new arrays to the previous inputs.
                self.files.remove_file(f"stages/{stage.key}.json")
            self.files.write_arrays(f"stages/{stage.key}.npz", output.arrays)
            size = sum(array.nbytes for array in output.weights.values())
            if stage.keeps_weights or 0 < size <= MAX_SMALL_WEIGHTS_BYTES:
                self.files.write_arrays(f"stages/{stage.key}.weights.npz", output.weights)
            # This file is written last, since it marks the stage as finished.
            self.files.write_json(f"stages/{stage.key}.json", asdict(result))
        self.files.remove_file(f"stages/{stage.key}.checkpoint.npz")
        self.files.remove_file(f"stages/{stage.key}.curves.json")

    def read_stage_result(self, key: str) -> Result | None:
        return self._read_result(f"stages/{key}.json")

    def read_live_curves(self, key: str) -> Curves | None:
        """Return the curves that a running stage has logged so far."""
        # This is polled for hours, and one failed request must not abort the sweep.
        with suppress(StoreError):
            return self.files.read_json(f"stages/{key}.curves.json")
        return None

    def has_weights(self, stage: Stage) -> bool:
        return self.files.has_valid_arrays(f"stages/{stage.key}.weights.npz")

    def has_stage(self, stage: Stage) -> bool:
        """Return whether `stage` is finished, uncorrupted and current. This reads all its files."""
        result = self.read_stage_result(stage.key)
        return (
            result is not None
            and is_current(stage, result)
            and (result.pack is None or self._is_pack_complete(result.pack))
            and self.files.has_valid_arrays(f"stages/{stage.key}.npz")
            and (not stage.keeps_weights or self.has_weights(stage))
        )

    def find_missing_stages(self, dependents: Iterable[Stage]) -> list[Stage]:
        """Return the stages to compute, parents first. Ancestors of a stored stage are skipped."""
        visited_keys: set[str] = set()
        missing: list[Stage] = []

        def visit_parents(stage: Stage) -> None:
            for parent in stage.parents.values():
                if parent.key not in visited_keys:
                    visited_keys.add(parent.key)
                    # The data stage has no entry, since planning stores it.
                    if parent.entry and not self.has_stage(parent):
                        visit_parents(parent)
                        missing.append(parent)

        for stage in dependents:
            visit_parents(stage)
        return missing

    def load_stage(self, stage: Stage) -> StageOutput:
        """Return the stored output of `stage`. Raise `RunError` if it is missing or corrupted."""
        result = self.read_stage_result(stage.key)
        arrays = self.files.read_arrays(f"stages/{stage.key}.npz")
        if result is None or arrays is None:
            raise RunError(
                f"The {stage.name} stage {stage.key} is missing or corrupted in {self.location}. "
                "Run the command again to rebuild it; on a cluster, all nodes must share the store."
            )
        return StageOutput(arrays, result.metrics, _StoredWeights(self.files, stage.key))

    def save_run(self, key: str, result: Result) -> None:
        self.files.write_json(f"runs/{key}.json", asdict(result))

    def save_failure(self, key: str, result: Result) -> None:
        """Save a failed `result`, unless another sweep has finished the run."""
        if not self.has_finished(key):
            self.save_run(key, result)

    def mark_pack_complete(self, pack_key: str, keys: Sequence[str]) -> None:
        """Record that all members of the pack, which have `keys`, are stored."""
        self.files.write_json(f"packs/{pack_key}.json", keys)

    def read_run_result(self, key: str) -> Result | None:
        return self._read_result(f"runs/{key}.json")

    def read_finished_runs(self, keys: Iterable[str]) -> dict[str, Result]:
        """Return the successful results among `keys`, without checking their inputs."""
        return {key: result for key, result in self.read_ended_runs(keys) if result.error is None}

    def remove_run(self, key: str) -> None:
        self.files.remove_file(f"runs/{key}.json")

    def has_finished(self, key: str) -> bool:
        """Return whether the run has a successful result, without checking its inputs."""
        result = self.read_run_result(key)
        return result is not None and not result.error and self._is_pack_complete(result.pack)

    def read_reusable_result(self, training: Stage) -> Result | None:
        """Return the result of the run `training` if it is successful and current."""
        result = self.read_run_result(training.key)
        if result is None or result.error or not self._is_pack_complete(result.pack):
            return None
        return result if is_current(training, result) else None

    def read_ended_runs(self, keys: Iterable[str]) -> Iterator[tuple[str, Result]]:
        """Yield the key and result of each run that failed, or whose pack is completely stored.

        A partially stored pack is retrained with the same members, which reproduces its numbers.
        """
        run_files, pack_files = (
            self.files.list_file_sizes("runs"),
            self.files.list_file_sizes("packs"),
        )
        stored_keys = [key for key in keys if f"{key}.json" in run_files]
        for key, result in zip(stored_keys, self.read_run_results(stored_keys), strict=True):
            if result and (result.error or f"{result.pack}.json" in pack_files):
                yield key, result

    def read_run_results(self, keys: Iterable[str]) -> Iterator[Result | None]:
        with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as pool:
            # Each read from a bucket is a round trip.
            read = (
                partial(pool.map, buffersize=_MAX_CONCURRENT_READS) if self.files.is_remote else map
            )
            yield from read(self.read_run_result, keys)

    def _is_pack_complete(self, pack_key: str | None) -> bool:
        return bool(self.files.read_json(f"packs/{pack_key}.json"))

    def _read_result(self, name: str) -> Result | None:
        content = self.files.read_json(name)
        return content and Result(**content)


class _StoredWeights(Mapping[str, np.ndarray]):
    """Loaded on first access, since most consumers of a stage need only its embeddings."""

    def __init__(self, files: StoreFiles, key: str) -> None:
        self._files, self._key = files, key

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return self._files.read_arrays(f"stages/{self._key}.weights.npz") or {}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)
