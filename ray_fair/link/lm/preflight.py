"""Downloads and checks language models before any stage starts. Imports torch lazily."""

from collections import defaultdict
from collections.abc import Iterable

import psutil

from ray_fair.core.stages import Stage
from ray_fair.link.lm.model_files import check_file_contents
from ray_fair.link.lm.resolution import (
    TINY,
    LanguageModelSource,
    fetch_model_directory,
    list_model_files,
)

# Half-precision weights double in size when they are loaded as float32.
_MEMORY_PER_FILE_BYTE = 3


def prepare_models(stages: Iterable[Stage]) -> None:
    """Download the pretrained models that `stages` read, and check that the stages can use them.

    A model that does not fit in this machine's memory gets only the check of its files. The
    worker that loads it then reports any other error.

    Raises:
        InputError: If a model cannot be downloaded, loaded, run or tuned as a stage requires.
    """
    stages_by_source: defaultdict[LanguageModelSource, list[Stage]] = defaultdict(list)
    for stage in stages:
        if stage.reads_language_model and stage.hints["lm_source"].name != TINY:
            stages_by_source[stage.hints["lm_source"]].append(stage)
    for source, source_stages in stages_by_source.items():
        paths = list_model_files(fetch_model_directory(source))
        check_file_contents(paths)
        file_bytes = sum(path.stat().st_size for path in paths)
        if _MEMORY_PER_FILE_BYTE * file_bytes <= psutil.virtual_memory().available:
            _check_model(source, source_stages)


def _check_model(source: LanguageModelSource, stages: list[Stage]) -> None:
    import torch

    from ray_fair.link.lm import loading
    from ray_fair.link.lm.precision import get_float32_fallback_reason

    model, tokenizer = loading.load_model(source), loading.load_tokenizer(source, ())
    loading.check_vocabulary(source, model, tokenizer)
    tuning_params = {stage.settings["params"] for stage in stages if stage.fine_tunes}
    for params in tuning_params:
        loading.get_tuned_modules(model, params.train_layers)
        if params.tuning == "lora":
            loading.find_lora_targets(model, params.train_layers)

    def run_forward_pass() -> None:
        ids = torch.tensor(tokenizer(["a short sample text"])["input_ids"])
        model(input_ids=ids, attention_mask=torch.ones_like(ids)).last_hidden_state.sum()

    with loading.convert_errors(source, "failed on a sample text"):
        run_forward_pass()
    precisions = {params.precision for params in tuning_params}
    precisions |= {stage.settings["precision"] for stage in stages if not stage.fine_tunes}
    if "bfloat16" in precisions and not get_float32_fallback_reason(source, torch.device("cpu")):
        with (
            loading.convert_errors(source, "failed in bfloat16", "Set encoder.precision=float32."),
            torch.autocast("cpu", torch.bfloat16),
        ):
            run_forward_pass()
