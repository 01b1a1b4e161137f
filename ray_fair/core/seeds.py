"""Named random streams, so that draws for one purpose do not affect those for another."""

import hashlib

import numpy as np


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Derive a 63-bit seed for NumPy or torch from a run's `seed` and the stream name `purpose`."""
    name = "/".join(str(part) for part in (seed, *purpose))
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) >> 1


def create_rng(seed: int, *purpose: str | int) -> np.random.Generator:
    """Return a NumPy generator for the stream `purpose` of the run with `seed`."""
    return np.random.default_rng(derive_seed(seed, *purpose))
