"""Memoization of the constants that layers derive from their inputs."""

from collections.abc import Callable
from functools import cached_property
from typing import Any


class ConstantCache:
    """A mixin that caches values derived from the instance, for the instance's lifetime."""

    def compute_once[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(self, *arguments)`, cached by `function` and `arguments`.

        The cache is filled in the first epoch, which is not captured as a CUDA graph, so `function`
        may exchange data with the host.
        """
        if (function, arguments) not in self._constants:
            self._constants[function, arguments] = function(self, *arguments)
        return self._constants[function, arguments]

    @cached_property
    def _constants(self) -> dict[Any, Any]:
        return {}
