"""Capture of an epoch as one CUDA graph, which removes the launch overhead of each kernel."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch

from ray_fair.nn.random import RunGenerators

log = logging.getLogger("ray_fair")


@contextmanager
def use_capture_stream(device: torch.device) -> Iterator[None]:
    """Switch a CUDA `device` to a side stream, because the default stream cannot be captured."""
    if device.type != "cuda":
        yield
        return
    stream, previous_stream = _get_stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(previous_stream)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        previous_stream.wait_stream(stream)


@cache
def _get_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream per device, because cuBLAS retains a workspace for every stream it uses."""
    return torch.cuda.Stream(device)


@contextmanager
def _raise_on_synchronization() -> Iterator[None]:
    """Raise before a synchronization reaches CUDA, where it would invalidate the capture.

    After an invalidated capture, torch 2.11's allocator never releases its cached memory.
    """
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # The mode is marked as a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


class CapturedFunction:
    """Calls `function` eagerly once, to build its constants, and then replays it as a CUDA graph.

    Call the instance inside `use_capture_stream`. If capture fails, every call runs eagerly.

    Args:
        function: The code to capture. Only its first call may synchronize with the host.
        generators: The random generators that `function` may use.
    """

    def __init__(self, function: Callable[[], None], generators: Sequence[RunGenerators]) -> None:
        self._function, self._generators = function, generators
        self._call_count = 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._call_count == 1:
            self._graph = self._capture_graph()
        self._call_count += 1
        if self._graph:
            self._graph.replay()
        else:
            self._function()

    def _capture_graph(self) -> torch.cuda.CUDAGraph | None:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        # Each registered generator costs two kernel launches per replay.
        used_generators = [
            generator
            for run_generators in self._generators
            if run_generators.is_used
            for generator in run_generators.generators
        ]
        for generator in used_generators:
            graph.register_generator_state(generator)
        default_generator = torch.cuda.default_generators[stream.device.index]
        states = [
            (generator, generator.clone_state())
            for generator in (default_generator, *used_generators)
        ]
        try:
            # Ray's threads may call CUDA during capture, which is an error in the default mode.
            with (
                torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
                _raise_on_synchronization(),
            ):
                self._function()
        except RuntimeError as error:
            # A failed capture leaves the generators in capture mode.
            for generator, state in states:
                generator.graphsafe_set_state(state)
            if isinstance(error, torch.OutOfMemoryError):
                raise
            reason = str(error.__context__ or error).partition("\n")[0]
            log.warning(f"CUDA graph capture failed, so training runs eagerly: {reason}")
            return None
        return graph
