"""The stages that run a pretrained model without tuning it."""

from typing import Any

import numpy as np
import torch

from ray_fair.core.stages import Arrays, StageContext, StageOutput
from ray_fair.link.lm.encoder import TextEncoder
from ray_fair.link.lm.link_predictor import tokenize_dataset
from ray_fair.link.lm.loading import load_model
from ray_fair.link.lm.resolution import LanguageModelSource


def compute_embeddings(context: StageContext, **encoder_arguments: Any) -> StageOutput:
    """Compute the `vanilla` stage: the embeddings of all nodes."""
    encoder, _ = _create_encoder(context, **encoder_arguments)
    embeddings = encoder.embed_nodes(np.arange(len(encoder.lengths)))
    return StageOutput({"embeddings": embeddings.cpu().numpy()})


def compute_frozen_states(
    context: StageContext, *, depth: int, **encoder_arguments: Any
) -> StageOutput:
    """Compute the `frozen_layers` stage: every token's state after the lowest `depth` layers."""
    encoder, tokens = _create_encoder(context, **encoder_arguments)
    states = encoder.compute_token_states(depth)
    return StageOutput({**tokens, "depth": np.array(depth), "states": states})


def _create_encoder(
    context: StageContext,
    *,
    data: StageOutput,
    lm_source: LanguageModelSource,
    lm: str,
    max_length: int,
    precision: str,
) -> tuple[TextEncoder, Arrays]:
    """Return the encoder and the tokens. `lm`, the model's identity, only enters the stage key."""
    tokens, device = tokenize_dataset(data, lm_source, max_length), torch.device(context.device)
    encoder = TextEncoder(load_model(lm_source), lm_source, tokens, device, precision=precision)
    return encoder, tokens
