"""The parameters for running and fine-tuning a language model."""

from typing import Literal

from pydantic import Field

from ray_fair.core.registry import Params


class InferenceParams(Params):
    max_length: int = Field(512, ge=4)
    """Each text is truncated to this many tokens, special tokens included."""
    precision: Literal["bfloat16", "float32"] = "bfloat16"
    """The language model computes in this type. A GPU without native bfloat16 uses float32."""


class TunedParams(InferenceParams):
    tuning: Literal["full", "lora"] = "full"
    """`full` tunes the weights, and `lora` tunes rank-8 adapters on the attention projections."""
    train_layers: int | None = Field(None, ge=1)
    """Only this many top layers are tuned. With null, the whole model is tuned."""
    batch_size: int = Field(16, ge=1)
    """One optimizer step uses this many node pairs, or this many triples in ANPO."""
    micro_batch_tokens: int = Field(8192, ge=1)
    """A batch is split into forward passes of about this many tokens. Lower it to save memory."""
