"""Exports an encoder's embeddings and fine-tuned model in NumPy and Transformers formats."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from scipy import sparse

from ray_fair.core.stages import Stage, StageOutput
from ray_fair.link.lm.head import HEAD_ARRAY_PREFIX, LinkHead
from ray_fair.link.lm.link_predictor import get_node_texts, load_weights
from ray_fair.link.lm.loading import enable_tuning, load_model, load_tokenizer, merge_adapters
from ray_fair.nn.random import fork_seeded_rng
from ray_fair.pipelines.link_run import get_embeddings


def export_encoder(
    stage: Stage, get_output: Callable[[Stage], StageOutput], output_directory: Path
) -> None:
    """Write `embeddings.npy`, and for a fine-tuned encoder also `model/` and `link_head.npz`.

    Args:
        stage: The stage that computes a run's embeddings.
        get_output: Returns the output of `stage` or of one of its ancestors. The output of a
            fine-tuning stage must include its weights.
        output_directory: The directory for the files, which is created if it is missing.
    """
    output = get_output(stage)
    if stage.fine_tunes:
        model_source, params = stage.hints["lm_source"], stage.settings["params"]
        model = load_model(model_source)
        with fork_seeded_rng(0, torch.device("cpu")):
            enable_tuning(model, params)
        load_weights(model, output.weights)
        merge_adapters(model)
        model.save_pretrained(output_directory / "model")
        tokenizer = load_tokenizer(model_source, get_node_texts(get_output(stage.parents["data"])))
        tokenizer.model_max_length = params.max_length
        tokenizer.save_pretrained(output_directory / "model")
        head = LinkHead.from_arrays(output.arrays).to_arrays()
        weights = {name.removeprefix(HEAD_ARRAY_PREFIX): values for name, values in head.items()}
        np.savez(output_directory / "link_head.npz", allow_pickle=False, **weights)
    embeddings = get_embeddings(output)
    output_directory.mkdir(parents=True, exist_ok=True)
    dense = embeddings.toarray() if isinstance(embeddings, sparse.csr_array) else embeddings
    np.save(output_directory / "embeddings.npy", dense)
