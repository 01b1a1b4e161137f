"""Identifies the format of an input file, and decompresses it within the size limit."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from dataclasses import dataclass
from enum import Enum
from pathlib import Path, PurePosixPath

from ray_fair.core.errors import InputError
from ray_fair.data.tables import limits

SUPPORTED_FORMATS = (
    "Supported formats are delimited text, Parquet and .xlsx and, for edges, SciPy .npz and "
    "Matrix Market. Each may be compressed as .gz, .bz2, .xz or .zip."
)

_MAX_COMPRESSION_DEPTH = 2
_CHUNK_BYTES = 1 << 24
_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
_DECOMPRESSORS = {rb"\x1f\x8b": gzip, rb"BZh[1-9](1AY|\x17rE)": bz2, rb"\xfd7zXZ\x00": lzma}
# zipfile raises RuntimeError for an encrypted member or an unsupported compression method.
_READ_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
_UNSUPPORTED_SIGNATURES = {
    rb"MATLAB \d\.\d MAT-file": "MATLAB .mat",
    rb"\x89HDF": "HDF5",
    rb"\x93NUMPY": "NumPy .npy",
    rb"\x80[\x02-\x05]": "Python pickle",
    rb"\xd0\xcf\x11\xe0": "Excel .xls or encrypted Office",
    rb"SQLite format 3": "SQLite",
    rb"(ARROW1|FEA1)\x00": "Arrow or Feather",
    rb"\x28\xb5\x2f\xfd": "Zstandard",
    rb"7z\xbc\xaf": "7-Zip",
    rb"Rar!\x1a": "RAR",
    rb"%PDF-": "PDF",
    rb"(?s).{257}ustar(\x00|  \x00)": "tar",
    rb"version https://git-lfs": "Git LFS pointer",
    rb"(?i)\s*<(!doctype html|html)": "HTML",
    rb'\s*(\[\s*[\[{]|\{\s*")': "JSON",
}
_UNSUPPORTED_SUFFIXES = {
    ".adjlist": "adjacency list",
    ".arff": "ARFF",
    ".dot": "Graphviz",
    ".dta": "Stata",
    ".gexf": "GEXF",
    ".gml": "GML",
    ".graphml": "GraphML",
    ".json": "JSON",
    ".jsonl": "JSON Lines",
    ".mat": "MATLAB .mat",
    ".ods": "OpenDocument",
    ".pickle": "Python pickle",
    ".pkl": "Python pickle",
    ".pt": "PyTorch",
    ".pth": "PyTorch",
    ".rdata": "R data",
    ".rds": "R data",
    ".sav": "SPSS",
    ".xlsb": "Excel .xlsb",
    ".xml": "XML",
}


class FileFormat(Enum):
    TEXT = "delimited text"
    PARQUET = "Parquet"
    XLSX = "Excel .xlsx"
    NPZ = "SciPy .npz"
    MATRIX_MARKET = "Matrix Market"


MATRIX_FORMATS = (FileFormat.NPZ, FileFormat.MATRIX_MARKET)


@dataclass(frozen=True)
class InputFile:
    path: Path
    format: FileFormat
    content: bytes
    """The decompressed bytes."""


def read_input_file(path: Path) -> InputFile:
    """Read and decompress `path`.

    Raises:
        InputError: The file is unreadable, exceeds MAX_FILE_BYTES or has an unsupported format.
    """
    try:
        _check_size(path, path.stat().st_size)
        name, content = path.name, path.read_bytes()
        for _ in range(_MAX_COMPRESSION_DEPTH + 1):
            if content.startswith(_ZIP_SIGNATURES):
                with zipfile.ZipFile(io.BytesIO(content)) as archive:
                    _check_size(path, sum(member.file_size for member in archive.infolist()))
                    if archive_format := _identify_archive(path, name, archive.namelist()):
                        return InputFile(path, archive_format, content)
                    name = _get_only_member(path, archive.namelist())
                    content = _read_limited_bytes(path, archive.open(name))
            elif (stream := _open_compressed_stream(content)) is not None:
                name, content = PurePosixPath(name).stem, _read_limited_bytes(path, stream)
            else:
                return InputFile(path, _identify_format(path, name, content), content)
    except _READ_ERRORS as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    raise InputError(f"{path} is compressed over {_MAX_COMPRESSION_DEPTH} times. Decompress it.")


def _check_size(path: Path, byte_count: int) -> None:
    if byte_count > limits.MAX_FILE_BYTES:
        raise InputError(
            f"{path} has over {limits.MAX_FILE_BYTES:,} bytes of uncompressed data, the limit "
            "for a table."
        )


def _open_compressed_stream(content: bytes) -> io.BufferedIOBase | None:
    for signature, module in _DECOMPRESSORS.items():
        if re.match(signature, content):
            return module.open(io.BytesIO(content))
    return None


def _read_limited_bytes(path: Path, stream: io.Reader[bytes]) -> bytes:
    buffer = io.BytesIO()
    while chunk := stream.read(_CHUNK_BYTES):
        _check_size(path, buffer.tell() + len(chunk))
        buffer.write(chunk)
    return buffer.getvalue()


def _identify_archive(path: Path, name: str, members: list[str]) -> FileFormat | None:
    """Return the format of a ZIP-based file, or None for a plain ZIP archive."""
    if "xl/workbook.xml" in members:
        return FileFormat.XLSX
    if members and all(member.endswith(".npy") for member in members):
        return FileFormat.NPZ
    _check_suffix(path, name)
    return None


def _get_only_member(path: Path, members: list[str]) -> str:
    # Directory entries and macOS metadata are not tables.
    names = [name for name in members if not re.search(r"/$|(^|/)(__MACOSX/|\.[^./])", name)]
    if len(names) != 1:
        raise InputError(
            f"{path} is a ZIP archive of {len(names)} files ({', '.join(names[:5])}), but must "
            "contain exactly one. Extract the table and set its path in the dataset file."
        )
    return names[0]


def _identify_format(path: Path, name: str, content: bytes) -> FileFormat:
    if re.match(rb"PAR1(?![\w,;\t|])", content):  # A CSV's first column may be named PAR1.
        return FileFormat.PARQUET
    if re.match(rb"(?i)(\xef\xbb\xbf)?\s*%%?MatrixMarket", content):
        return FileFormat.MATRIX_MARKET
    for signature, format_name in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, content):
            raise _make_format_error(path, format_name)
    _check_suffix(path, name)
    if content.startswith(b"<?xml"):
        raise _make_format_error(path, "XML")
    # Without its banner, a Matrix Market file's size line would be parsed as an edge.
    return FileFormat.MATRIX_MARKET if name.lower().endswith(".mtx") else FileFormat.TEXT


def _check_suffix(path: Path, name: str) -> None:
    if format_name := _UNSUPPORTED_SUFFIXES.get(PurePosixPath(name).suffix.lower()):
        raise _make_format_error(path, format_name)


def _make_format_error(path: Path, format_name: str) -> InputError:
    return InputError(
        f"{path} has the unsupported format {format_name}. Convert it. {SUPPORTED_FORMATS}"
    )
