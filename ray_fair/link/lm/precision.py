"""Decides where `encoder.precision=bfloat16` enables autocast."""

import torch

from ray_fair.link.lm.resolution import LanguageModelSource

# DeBERTa v1 fills its attention mask with the float32 minimum, which overflows bfloat16.
_FLOAT32_ONLY_TYPES = {"deberta"}


def get_float32_fallback_reason(source: LanguageModelSource, device: torch.device) -> str | None:
    """Return why `source` must compute in float32 on `device`, or None if it can use bfloat16."""
    if source.model_type in _FLOAT32_ONLY_TYPES:
        return f"{source.model_type} models do not support bfloat16"
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "this GPU has no native bfloat16"
    return None
