"""Compute one stage or one pack, and store the results. This module does not depend on Ray."""

import gc
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from cachetools import LRUCache

from ray_fair.core.errors import InputError, MethodError, RunError, StoreError
from ray_fair.core.results import (
    Result,
    downsample_curve,
    get_library_versions,
    select_finite_metrics,
)
from ray_fair.core.stages import (
    RunOutput,
    Stage,
    StageOutput,
    TrainingStage,
    compute_digest,
    compute_outputs,
    list_ancestors,
)
from ray_fair.engine.cuda import find_cuda_problem
from ray_fair.engine.timeout import enforce_timeout
from ray_fair.plugins.dependencies import get_call, get_sources, merge_inputs
from ray_fair.plugins.inputs import record_inputs
from ray_fair.spaces.packs import split_pack
from ray_fair.storage.contexts import StoredContext
from ray_fair.storage.model_cache import download_stage_model
from ray_fair.storage.store import Store

_MAX_CURVE_POINTS = 20
_CACHE_BYTES = 2**30
_MAX_TRACEBACK_FRAMES = 8

_output_cache: LRUCache[tuple[str, str], StageOutput] = LRUCache(
    _CACHE_BYTES, lambda output: min(_CACHE_BYTES, sum(a.nbytes for a in output.arrays.values()))
)


@dataclass(frozen=True)
class Worker:
    """Computes stages and runs in the calling process. It is pickled and sent to Ray's workers."""

    store: Store
    device: str
    threads: int | None = None
    is_remote: bool = False
    """It may run on another node than the driver, so it loads language models from the store."""
    timeout_seconds: float | None = None
    """The time limit of each run, and of each stage that executes user code."""

    def load_output(self, stage: Stage) -> StageOutput:
        """Return the stored output of `stage`, from this process's cache if possible."""
        if get_sources(stage):
            # It is recomputed under the same key when an input of the user's code changes.
            return self.store.load_stage(stage)
        cache_key = (self.store.location, stage.key)
        if cache_key not in _output_cache:
            _output_cache[cache_key] = self.store.load_stage(stage)
        return _output_cache[cache_key]

    def compute_stage(self, stage: Stage, rank: int = 0, workers: int = 1) -> StageOutput:
        """Compute and store one stage. Raise its `RunError` if it fails."""
        (output,) = self.compute_pack([stage], rank, workers)
        if isinstance(output, RunError):
            raise output
        return output

    def compute_pack(
        self, pack: Sequence[Stage], rank: int = 0, workers: int = 1
    ) -> list[StageOutput | RunError]:
        """Compute stages in one call of their entry, and store those that succeed.

        Args:
            pack: Stages with the same entry and batch key.
            rank: The index of this process among the data-parallel workers. Only rank 0 stores.
            workers: The number of data-parallel workers.
        """
        if self.is_remote:
            pack = [download_stage_model(self.store.files, stage) for stage in pack]
        keys = [stage.key for stage in pack]
        pack_key = compute_digest(keys) if len(pack) > 1 else None
        upstream = self._read_upstream_results(pack)
        get_output = self._load_parent_outputs(pack, upstream)
        timeout_seconds = self.timeout_seconds if get_call(pack[0]) else None
        with (
            self._configure_process() as environment,
            self._open_context(pack, upstream, is_writer=rank == 0) as context,
        ):
            with record_inputs() as recorder, enforce_timeout(timeout_seconds, len(pack)):
                outputs = compute_outputs(context, pack, get_output)
            if rank:
                return outputs
            seconds, end_time = context.elapsed_seconds / len(pack), time.time()
            for stage, output in zip(pack, outputs, strict=True):
                if isinstance(output, StageOutput):
                    result = Result(
                        name=stage.name,
                        parents=_get_parent_keys(stage),
                        metrics=select_finite_metrics(output.metrics),
                        curves=context.curves,
                        seconds=seconds,
                        ended=end_time,
                        environment={**environment, "workers": str(workers)},
                        pack=pack_key,
                        inputs=merge_inputs(stage, recorder.get_checksums(), upstream),
                    )
                    self.store.save_stage(stage, output, result)
            if pack_key:
                self.store.mark_pack_complete(pack_key, keys)
        return outputs

    def train_pack(self, pack: Sequence[TrainingStage]) -> list[Result]:
        """Train runs in one call of their entry, and store and return their results."""
        upstream = self._read_upstream_results(pack)
        train, get_output = pack[0].load_entry(), self._load_parent_outputs(pack, upstream)
        arguments = [training.build_arguments(get_output) for training in pack]
        keys = [training.key for training in pack]
        stage_seconds = {key: r.worker_seconds if r else 0.0 for key, r in upstream.items()}
        pack_key, results = compute_digest(keys), []
        with (
            self._configure_process() as environment,
            self._open_context(pack, upstream) as context,
        ):
            with record_inputs() as recorder, enforce_timeout(self.timeout_seconds, len(pack)):
                outputs: list[RunOutput] = train(context, arguments)
            seconds, end_time = context.elapsed_seconds / len(pack), time.time()
            for training, output in zip(pack, outputs, strict=True):
                curves = {
                    name: downsample_curve(curve, _MAX_CURVE_POINTS)
                    for name, curve in output.curves.items()
                }
                result = Result(
                    name=training.name,
                    parents=_get_parent_keys(training),
                    metrics=select_finite_metrics(output.metrics),
                    groups=list(output.groups),
                    curves=curves,
                    notes=output.notes,
                    collapsed=bool(output.collapsed),
                    error=output.error,
                    seconds=seconds,
                    stage_seconds={s.key: stage_seconds[s.key] for s in list_ancestors([training])},
                    ended=end_time,
                    environment=environment,
                    pack=pack_key,
                    inputs=merge_inputs(training, recorder.get_checksums(), upstream),
                )
                self.store.save_run(training.key, result)
                results.append(result)
            self.store.mark_pack_complete(pack_key, keys)
        return results

    def compute_with_bisection(self, pack: Sequence[Stage]) -> dict[str, str]:
        """Compute a pack of stages. Return the reason for each that fails, by its key."""
        failures: dict[str, str] = {}

        def compute_stages(stages: Sequence[Stage]) -> None:
            for stage, output in zip(stages, self.compute_pack(stages), strict=True):
                if isinstance(output, RunError):
                    failures[stage.key] = format_error(output)

        def record_failure(stage: Stage, reason: str) -> None:
            failures[stage.key] = reason

        self._bisect_on_error(pack, compute_stages, record_failure)
        return failures

    def train_with_bisection(self, pack: Sequence[TrainingStage]) -> None:
        """Train a pack of runs, and store the result or the failure of each."""

        def save_failure(training: TrainingStage, reason: str) -> None:
            self.store.save_failure(training.key, create_failed_result(training, reason))

        self._bisect_on_error(pack, self.train_pack, save_failure)

    def get_gpu_memory(self) -> int:
        """Return the total bytes of this process's GPU. Raise `RunError` if torch cannot use it."""
        import torch

        if problem := find_cuda_problem():
            raise RunError(problem)
        return torch.cuda.get_device_properties(0).total_memory

    def _bisect_on_error[S: Stage](
        self,
        pack: Sequence[S],
        compute: Callable[[Sequence[S]], object],
        on_failure: Callable[[S, str], None],
    ) -> None:
        """If `compute` raises, bisect `pack` until each failing member is isolated."""
        reason = None
        try:
            compute(pack)
        except StoreError:
            # No member caused this error, so bisection would only repeat the work.
            raise
        except Exception as error:
            reason = format_error(error)
        # This is outside the handler, so that no traceback references the failed pack's tensors.
        if reason or self.device == "cuda":
            _release_memory()
        if reason and len(pack) == 1:
            on_failure(pack[0], reason)
        elif reason:
            for half in split_pack(pack):
                self._bisect_on_error(half, compute, on_failure)

    def _read_upstream_results(self, pack: Sequence[Stage]) -> dict[str, Result | None]:
        return {
            stage.key: self.store.read_stage_result(stage.key) for stage in list_ancestors(pack)
        }

    def _load_parent_outputs(
        self, pack: Sequence[Stage], upstream: Mapping[str, Result | None]
    ) -> Callable[[Stage], StageOutput]:
        """Import the entry and read the parents, so that neither counts as the pack's time."""
        pack[0].load_entry()
        parents = {parent.key: parent for stage in pack for parent in stage.parents.values()}
        outputs = {key: self.load_output(parent) for key, parent in parents.items()}
        for parent in filter(get_sources, parents.values()):
            before, after = upstream[parent.key], self.store.read_stage_result(parent.key)
            if not (before and after and before.inputs == after.inputs):
                raise RunError(
                    f"Another command replaced the {parent.name} stage {parent.key} while it was "
                    "being read. Run the command again."
                )
        return lambda parent: outputs[parent.key]

    @contextmanager
    def _open_context(
        self,
        pack: Sequence[Stage],
        upstream: Mapping[str, Result | None],
        *,
        is_writer: bool = True,
    ) -> Iterator[StoredContext]:
        """Yield the pack's context. Remove its checkpoints on exit, unless it can be resumed."""
        if pack[0].fine_tunes:
            key = pack[0].key
        else:
            # A recomputed ancestor may have another output, so it invalidates the checkpoints.
            end_times = [result and result.ended for result in upstream.values()]
            key = compute_digest([[stage.key for stage in pack], end_times, self.device])
        context = StoredContext(self.device, self.store, key, is_writer=is_writer)
        try:
            yield context
        except Exception as error:
            # A failed pack is split, and its halves have other keys.
            if not (isinstance(error, StoreError) or pack[0].fine_tunes):
                context.remove_checkpoints()
            raise
        context.remove_checkpoints()

    @contextmanager
    def _configure_process(self) -> Iterator[dict[str, str]]:
        """Apply the default numerical settings, and yield the value of `Result.environment`."""
        import torch

        from ray_fair.plugins.process_state import use_default_settings

        self._check_device()
        with use_default_settings(self.threads):
            yield {
                **get_library_versions(),
                "device": self.device,
                "threads": str(torch.get_num_threads()),
            }

    def _check_device(self) -> None:
        if self.device == "cuda" and (problem := find_cuda_problem()):
            raise RunError(f"A GPU was assigned, but {problem}.")


def _release_memory() -> None:
    """Free unreachable tensors, and return cached CUDA memory to the processes that share the GPU.

    After an error that corrupts the CUDA context this raises, so that Ray replaces the process.
    """
    gc.collect()
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def _get_parent_keys(stage: Stage) -> list[str]:
    return [parent.key for parent in stage.parents.values()]


def get_parent_failure(stage: Stage, failures: Mapping[str, str]) -> str | None:
    """Return the reason of the first parent whose key is in `failures`."""
    return next((failures[key] for key in _get_parent_keys(stage) if key in failures), None)


def create_failed_result(stage: Stage, reason: str) -> Result:
    """Return the result of `stage` for the error message `reason`."""
    return Result(name=stage.name, parents=_get_parent_keys(stage), error=reason, ended=time.time())


def format_error(error: BaseException) -> str:
    """Return a summary of `error`, followed by its traceback if it is an unexpected exception."""
    if isinstance(error, InputError | RunError) and not isinstance(error, MethodError):
        return str(error)
    cause = error.__cause__ if isinstance(error, MethodError) else None
    lines = traceback.format_exception(cause or error, limit=-_MAX_TRACEBACK_FRAMES)
    return "\n".join([summarize_error(error), "".join(lines)])


def summarize_error(error: BaseException) -> str:
    """Return the message for `error`, without a traceback."""
    is_expected = isinstance(error, InputError | RunError)
    summary = str(error) if is_expected else f"{type(error).__name__}: {error}".partition("\n")[0]
    if "CUDA out of memory" in summary or "CUDA error: out of memory" in summary:
        summary = (
            "The GPU ran out of memory with a pack of one. Set resources.gpus=1 to share the GPU"
            " with no other pack, lower hidden or layers, or for a language model lower"
            " encoder.micro_batch_tokens."
        )
    return summary
