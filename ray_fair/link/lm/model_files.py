"""The files of a model directory that loading may read, and their checksums."""

import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from ray_fair.core.errors import InputError
from ray_fair.core.paths import compute_file_sha256

CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHT_FILE = "adapter_model.safetensors"
METADATA_PATTERNS = ["*.json", "*.txt", "*.model", "*.codes", "*.spm", "*.tokenizer"]
"""Match the configuration files and the files of every Transformers tokenizer."""
WEIGHT_PATTERNS = ["model.safetensors", "model-*.safetensors", ADAPTER_WEIGHT_FILE]

_WEIGHT_INDEX_FILE = "model.safetensors.index.json"
_VOCABULARY_PATTERNS = ["tokenizer.json", "vocab.*", "*.model"]
_LFS_POINTER_PREFIX = b"version https://git-lfs"


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or raise `InputError` if it holds none."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"encoder.lm: {path} is not a valid JSON object: {error}") from None


def list_files(directory: Path) -> list[Path]:
    """Return the configuration, tokenizer, weight and adapter files of `directory`, sorted."""
    patterns = METADATA_PATTERNS + WEIGHT_PATTERNS
    paths = {path for pattern in patterns for path in directory.glob(pattern)}
    weight_names = _list_weight_names(directory)
    paths |= {directory / name for name in weight_names if name.endswith(".safetensors")}
    return sorted(path for path in paths if path.parent == directory and path.is_file())


def list_model_only_files(directory: Path) -> list[Path]:
    """Return those of `list_files` that define the model without its tokenizer and adapter."""
    names = {CONFIG_FILE, _WEIGHT_INDEX_FILE, *_list_weight_names(directory)}
    return [path for path in list_files(directory) if path.name in names]


def has_adapter(directory: Path) -> bool:
    return (directory / ADAPTER_CONFIG_FILE).is_file()


def is_adapter_only(directory: Path) -> bool:
    """Return whether `directory` holds a PEFT adapter whose base model is stored elsewhere."""
    return has_adapter(directory) and not (directory / CONFIG_FILE).is_file()


def has_tokenizer(directory: Path) -> bool:
    return any(any(directory.glob(pattern)) for pattern in _VOCABULARY_PATTERNS)


def find_missing_file(directory: Path) -> str | None:
    """Return the name of a required file that `directory` lacks, or None if it is complete."""
    required = [ADAPTER_WEIGHT_FILE] if has_adapter(directory) else []
    if not is_adapter_only(directory):
        if not (directory / CONFIG_FILE).is_file():
            return CONFIG_FILE
        if not has_tokenizer(directory):
            return "tokenizer files"
        required += _list_weight_names(directory)
    present = {path.name for path in list_files(directory)}
    return next((name for name in required if name not in present), None)


def compute_checksums(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each of `list_files(directory)`, by file name."""
    checksums = {}
    for path in list_files(directory):
        status = path.stat()
        try:
            checksums[path.name] = _hash_file(path.absolute(), status.st_size, status.st_ctime_ns)
        except OSError as error:
            raise InputError(f"encoder.lm: cannot read {path}: {error.strerror}.") from None
    return checksums


def check_file_contents(paths: Iterable[Path]) -> None:
    """Raise `InputError` for a Git LFS pointer, or a truncated or corrupt safetensors file."""
    from safetensors import SafetensorError, safe_open

    for path in paths:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER_PREFIX)) == _LFS_POINTER_PREFIX:
                raise InputError(
                    f"encoder.lm: {path} is a Git LFS pointer, not the file's content. "
                    f"Run `git lfs pull` in {path.parent}."
                )
        if path.suffix == ".safetensors":
            try:
                safe_open(path, "numpy")
            except SafetensorError as error:
                raise InputError(
                    f"encoder.lm: {path} is truncated or corrupt ({error}). "
                    "Download or save it again."
                ) from None


def _list_weight_names(directory: Path) -> list[str]:
    """Return the names of the weight files, with the precedence that Transformers uses."""
    config_path, index_path = directory / CONFIG_FILE, directory / _WEIGHT_INDEX_FILE
    if config_path.is_file() and (
        name := read_json_object(config_path).get("transformers_weights")
    ):
        return [str(name)]
    if index_path.is_file() and not (directory / "model.safetensors").is_file():
        return sorted(set(read_json_object(index_path).get("weight_map", {}).values()))
    return ["model.safetensors"]


@cache
def _hash_file(path: Path, size_bytes: int, change_time_ns: int) -> str:
    """Return the SHA-256 of `path`. `size_bytes` and `change_time_ns` only key the cache."""
    return compute_file_sha256(path)
