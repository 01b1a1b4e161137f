"""Seeded random numbers: torch's global generators, and one generator per run on the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from ray_fair.nn.backend import Backend


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's CPU and `device` generators with `seed`; restore their state on exit."""
    is_cuda = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if is_cuda else []):
        torch.default_generator.manual_seed(seed)
        if is_cuda:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


class RunGenerators:
    """One `torch.Generator` per run, so that a run's random numbers do not depend on its batch.

    The number of values that a run draws must depend on that run alone, never on padding.

    Attributes:
        is_used: Whether any value was drawn. Only used generators are registered with a CUDA graph.
    """

    def __init__(self, seeds: Sequence[int], backend: Backend) -> None:
        self.backend = backend
        self.generators = [torch.Generator(backend.device).manual_seed(seed) for seed in seeds]
        self.is_used = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Return `self`, so that copies of a module share their generators."""
        return self

    def draw_uniform(self, *shape: int) -> Tensor:
        """Return float32 values in [0, 1) with shape (runs, *shape)."""
        self.is_used = True
        values = torch.empty(
            len(self.generators), *shape, dtype=torch.float32, device=self.backend.device
        )
        for row, generator in zip(values.unbind(), self.generators, strict=True):
            row.uniform_(generator=generator)
        return values

    def draw_words(self, word_counts: Sequence[int], length: int) -> Tensor:
        """Return int64 words of 64 random bits with shape (runs, length).

        Row `r` starts with `word_counts[r]` random words. The rest of the row is unspecified.
        """
        self.is_used = True
        words = torch.empty(
            len(word_counts) * length, dtype=torch.int64, device=self.backend.device
        )
        segments = words.split(
            [size for word_count in word_counts for size in (word_count, length - word_count)]
        )
        for segment, generator in zip(segments[::2], self.generators, strict=True):
            segment.random_(-(2**63), None, generator=generator)
        return words.view(len(word_counts), length)
