"""Estimate the CO₂e emissions of a computation, as in Appendix A of the NIFA reproduction."""

from collections import Counter
from collections.abc import Mapping, Sequence

from pydantic import Field

from ray_fair.core.registry import Params


class EmissionFactors(Params):
    """Emission factors. The defaults describe the A100 cluster of the NIFA reproduction."""

    intensity: float = Field(default=0.22, alias="emissions.intensity", ge=0)
    """The electricity's carbon intensity, in kilograms of CO₂e per kilowatt-hour."""
    pue: float = Field(default=1.19, alias="emissions.pue", ge=1)
    """The data centre's power usage effectiveness."""
    power: float = Field(default=0.375, alias="emissions.power", ge=0)
    """The power draw of one busy worker, in kilowatts."""

    def estimate_grams(self, seconds: float) -> float:
        """Return the grams of CO₂e that one worker emits in `seconds`."""
        return 1000 * self.intensity * self.pue * self.power * seconds / 3600


def split_shared_costs(costs: Sequence[Mapping[str, float]]) -> list[float]:
    """Return each run's total cost, with a shared stage split equally among the runs that use it.

    Args:
        costs: For each run, the cost of its training and of each of its stages, by key.
    """
    run_counts = Counter(key for run_costs in costs for key in run_costs)
    return [sum(cost / run_counts[key] for key, cost in run_costs.items()) for run_costs in costs]
