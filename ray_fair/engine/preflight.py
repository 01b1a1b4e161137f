"""Checks before work starts: reject what is too large or too slow, and fetch language models."""

from collections.abc import Iterable, Sequence

from ray_fair.core.errors import InputError
from ray_fair.core.stages import Stage
from ray_fair.pipelines.link_plan import prefetch_language_models
from ray_fair.spaces.keys import Resources

_MAX_CPU_DAYS_WITH_AUTO_DEVICE = 2


def find_memory_shortage(stages: Iterable[Stage], memory: float) -> str | None:
    """Return an error message if one of `stages` needs more than `memory` bytes, else None."""
    for stage in stages:
        if stage.cost.memory > memory:
            return (
                f"{stage.label} needs at least {stage.cost.memory / 2**30:,.1f} GiB of memory, and "
                f"the largest machine has {memory / 2**30:,.1f} GiB. Lower its `hidden` or "
                "`layers` parameter or the number of features, or use a larger machine."
            )
    return None


def run_preflight_checks(
    stages: Sequence[Stage], resources: Resources, device: str, cores: int
) -> None:
    """Check that `stages` can finish in reasonable time, and download their language models.

    Args:
        stages: The stages to compute.
        resources: The user's request.
        device: The device that `resources.device` resolved to.
        cores: The number of CPU cores that compute the stages.

    Raises:
        InputError: If `device=auto` resolved to CPUs, and the language models would take days.
    """
    model_stages = [stage for stage in stages if stage.reads_language_model or stage.fine_tunes]
    days = sum(stage.cost.seconds for stage in model_stages) / cores / (24 * 3600)
    if device == "cpu" and resources.device == "auto" and days > _MAX_CPU_DAYS_WITH_AUTO_DEVICE:
        raise InputError(
            f"No usable GPU was found, and fine-tuning would take roughly {days:,.0f} days on "
            f"{cores} CPUs. Use --profile cpu for a smaller study, --set device=cuda to make an "
            "autoscaler add GPUs, or --set device=cpu to run on CPUs anyway."
        )
    prefetch_language_models(stages)
