"""Locate shipped spaces, and resolve `include` keys."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray_fair.core.errors import InputError, suggest_name
from ray_fair.core.paths import get_absolute_path
from ray_fair.core.yaml_loader import read_yaml
from ray_fair.spaces.values import Layer, merge_layers, read_layer


def list_shipped_spaces() -> dict[str, Path]:
    """Return the path of each shipped space, by name."""
    return _find_shipped_files("*.yaml")


def read_section(section: Mapping[str, Any], base_directory: Path) -> Layer:
    """Return the keys of a `space`, grid or profile, merged over the files that it includes."""
    local_keys = {
        key: value for key, value in section.items() if key.strip().casefold() != "include"
    }
    layer: Layer = {}
    for key in section.keys() - local_keys.keys():
        for name in section[key] if isinstance(section[key], list) else [section[key]]:
            layer = merge_layers(layer, _read_include(str(name), base_directory))
    return merge_layers(layer, read_layer(local_keys, base_directory))


def _read_include(name: str, base_directory: Path) -> Layer:
    shipped_files = _find_shipped_files("shared/*.yaml")
    path = shipped_files.get(name.casefold()) or get_absolute_path(name, base_directory)
    if not path.is_file():
        raise InputError(
            f"include: {name} is not a shipped file, and {path} does not exist. "
            f"{suggest_name(name, shipped_files)}"
        )
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise InputError(f"include: {path} must be a mapping of keys to values, like `space:`.")
    layer = read_layer(content, path.parent)
    return {replace(key, is_optional=True): values for key, values in layer.items()}


def _find_shipped_files(pattern: str) -> dict[str, Path]:
    package_directory = Path(__file__).resolve().parents[1]
    # The directory is inside the package in a wheel, and next to it in a checkout.
    candidates = (package_directory / "search_spaces", package_directory.parent / "search_spaces")
    directory = next(candidate for candidate in candidates if candidate.is_dir())
    return {path.stem: path for path in sorted(directory.glob(pattern))}
