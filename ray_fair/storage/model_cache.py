"""Distribute pretrained language models through the store, to nodes that lack their files."""

from collections.abc import Iterable
from dataclasses import replace

from ray_fair.core.errors import RunError
from ray_fair.core.paths import compute_file_sha256
from ray_fair.core.stages import Stage
from ray_fair.link.lm.resolution import (
    TINY,
    LanguageModelSource,
    fetch_model_directory,
    list_model_files,
)
from ray_fair.storage.filesystem import StoreFiles

_SOURCE_HINT = "lm_source"


def publish_models(files: StoreFiles, stages: Iterable[Stage]) -> None:
    """Upload each language model that `stages` load, unless it is already in the store."""
    for source in filter(None, set(map(_get_model_source, stages))):
        prefix = f"models/{source.identity}"
        if files.read_json(f"{prefix}.json") is None:
            paths = list_model_files(fetch_model_directory(source))
            for path in paths:
                files.upload_file(f"{prefix}/{path.name}", path)
            # The manifest is written last, since it marks the upload as complete.
            files.write_json(
                f"{prefix}.json", {path.name: compute_file_sha256(path) for path in paths}
            )


def download_stage_model(files: StoreFiles, stage: Stage) -> Stage:
    """Download the language model of `stage`, and return a copy of `stage` that loads it locally.

    Raises:
        RunError: If a file of the model is absent from the store or has a wrong checksum.
    """
    if not (source := _get_model_source(stage)):
        return stage
    prefix = f"models/{source.identity}"
    checksums = files.read_json(f"{prefix}.json") or {}
    paths = [files.download_to_cache(f"{prefix}/{name}") for name in checksums]
    valid_paths = [
        path for path in paths if path and compute_file_sha256(path) == checksums[path.name]
    ]
    if not valid_paths or valid_paths != paths:
        files.remove_file(f"{prefix}.json")
        raise RunError(
            f"The store's copy of {source.name} is missing or corrupt. "
            "Run the command again to replace it."
        )
    local_source = replace(source, name=str(valid_paths[0].parent), is_on_hub=False)
    return replace(stage, hints={**stage.hints, _SOURCE_HINT: local_source})


def _get_model_source(stage: Stage) -> LanguageModelSource | None:
    source: LanguageModelSource | None = stage.hints.get(_SOURCE_HINT)
    return source if source and source.name != TINY else None
