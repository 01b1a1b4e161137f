"""Data parallelism. Without a process group there is one worker and no communication."""

from collections.abc import Sequence

from torch import Tensor, distributed


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def get_rank() -> int:
    return distributed.get_rank() if _is_distributed() else 0


def shard_by_rank[Item](items: Sequence[Item]) -> list[tuple[int, Item]]:
    """Return this worker's shard of `items`, each with its index in `items`."""
    world_size = distributed.get_world_size() if _is_distributed() else 1
    return list(enumerate(items))[get_rank() :: world_size]


def all_reduce_sum(values: Tensor) -> Tensor:
    """Sum `values` over the workers in place, and return `values`."""
    if _is_distributed():
        distributed.all_reduce(values)
    return values
