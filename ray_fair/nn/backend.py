"""The device and dtype of a run's tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ray_fair.nn.sparse import SparseMatrix


@dataclass(frozen=True)
class Backend:
    """Creates tensors on `device`, with `dtype` for floating-point values."""

    device: str = "cpu"
    dtype: torch.dtype = torch.float32

    def to_tensor(self, values: Any) -> Tensor:
        """Return a dense, contiguous floating-point copy of an array or SciPy sparse matrix."""
        values = values.toarray() if sparse.issparse(values) else values
        return torch.tensor(values, dtype=self.dtype, device=self.device).contiguous()

    def to_index_tensor(self, values: np.ndarray) -> Tensor:
        """Return an int64 copy of `values`."""
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def to_sparse_matrix(self, matrix: sparse.sparray) -> SparseMatrix:
        """Return a copy of `matrix` that can be multiplied with dense tensors on the device."""
        return SparseMatrix(matrix, self.device, self.dtype)


def quantize_dropout_rate(rate: float) -> tuple[int, float]:
    """Quantize the dropout probability `rate` to 16 bits.

    Returns:
        The threshold, such that an entry is dropped if its random 16-bit integer is below it, and
        the scale of the retained entries that preserves the expected value.
    """
    threshold = min(round(rate * 2**16), 2**16 - 1)
    return threshold, 2**16 / (2**16 - threshold)
