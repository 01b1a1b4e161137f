"""Reads edges from an adjacency matrix in SciPy .npz or Matrix Market format."""

import io
import zipfile
import zlib

import numpy as np
from scipy import sparse

from ray_fair.core.errors import InputError
from ray_fair.data.tables import limits
from ray_fair.data.tables.formats import FileFormat, InputFile
from ray_fair.data.tables.node_ids import NodeIndex, parse_unique_integers
from ray_fair.data.tables.schema import DatasetSchema

PARSER_ERRORS = (
    OSError,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
    OverflowError,
    MemoryError,
    NotImplementedError,
    zipfile.BadZipFile,
    zlib.error,
)
"""The exceptions that NumPy, SciPy and json raise for a truncated or malformed file."""


def read_adjacency(file: InputFile, nodes: NodeIndex, schema: DatasetSchema) -> np.ndarray:
    """Return the (row, column) of each non-zero entry, with shape [edges, 2].

    Row i of the matrix is row i of the node table.

    Raises:
        InputError: The matrix is malformed, is not [nodes, nodes], or is ambiguous.
    """
    if schema.ends or schema.weight:
        raise InputError(f"{file.path} is a matrix without column names. Remove ends and weight.")
    _check_node_order(file, nodes)
    try:
        read_matrix = _read_npz if file.format is FileFormat.NPZ else _read_matrix_market
        matrix = read_matrix(file, len(nodes))
    except InputError:
        raise
    except PARSER_ERRORS as error:
        raise InputError(f"{file.path} cannot be read as {file.format.value}: {error}") from None
    pairs = np.column_stack(matrix.coords)
    if schema.weight is not False and not (matrix.data.real >= 0).all():
        raise InputError(
            f"{file.path} has negative or NaN entries, which may not be edges. Remove them, or "
            "add weight: false to the dataset file to read every non-zero entry as an edge."
        )
    return pairs[matrix.data != 0]


def _read_npz(file: InputFile, node_count: int) -> sparse.coo_array:
    with np.load(io.BytesIO(file.content), allow_pickle=False) as arrays:
        if "format" not in arrays:
            raise InputError(
                f"{file.path} contains the NumPy arrays {', '.join(list(arrays)[:5])}, not a "
                "sparse matrix. Save the adjacency matrix with scipy.sparse.save_npz."
            )
    matrix = sparse.load_npz(io.BytesIO(file.content))  # This also disables pickle.
    _check_shape(file, matrix.shape, node_count)
    if hasattr(matrix, "check_format"):
        matrix.check_format()  # Conversion does not check the bounds of compressed indices.
    return sparse.coo_array(matrix)


def _read_matrix_market(file: InputFile, node_count: int) -> sparse.coo_array:
    from scipy.io import mminfo, mmread

    content = file.content.removeprefix(b"\xef\xbb\xbf").strip() + b"\n"
    row_count, column_count, entry_count, *_ = mminfo(io.BytesIO(content))
    _check_shape(file, (row_count, column_count), node_count)
    if entry_count > limits.MAX_DENSE_CELLS:
        raise InputError(f"{file.path} has over {limits.MAX_DENSE_CELLS:,} entries, the limit.")
    return sparse.coo_array(mmread(io.BytesIO(content), spmatrix=False))


def _check_shape(file: InputFile, shape: tuple[int, ...], node_count: int) -> None:
    if shape != (node_count, node_count):
        raise InputError(
            f"{file.path} has shape {shape}, but the adjacency matrix of the node table must have "
            f"shape {(node_count, node_count)}."
        )


def _check_node_order(file: InputFile, nodes: NodeIndex) -> None:
    """Reject ids that are a permutation of the matrix's indices, counted from 0 or 1."""
    if nodes.column is None or not (ids := parse_unique_integers(nodes.column)):
        return
    if ids != sorted(ids) and min(ids) <= 1 and max(ids) - min(ids) + 1 == len(ids):
        name = nodes.column.name
        raise InputError(
            f"{file.path} may be indexed by column {name} or by the row order of the node table. "
            f"For the former, sort the node table by {name}. For the latter, set id: false and "
            f"list {name} under drop."
        )
