"""The methods that are timed, from the catalogs, and the stages that each consists of."""

from benchmarks.sweep_timing import Workload
from ray_fair.link.decoders.catalog import DECODERS
from ray_fair.node.attacks.catalog import ATTACKS
from ray_fair.node.models.catalog import VICTIMS

MODEL_CASES = {name: {"model": name} for name in VICTIMS} | {
    "gcn_10_layers": {"model": "gcn", "model.layers": 10}
}
DECODER_CASES = {
    f"{name}_decoder": {"decoder": name} for name, decoder in DECODERS.items() if decoder.entry
}
ATTACK_CASES = {name: {"attack": name} for name, attack in ATTACKS.items() if attack.plan}
CASES = MODEL_CASES | DECODER_CASES | ATTACK_CASES


def get_params(runner, values):
    """Return the parameters of the method that the first key of `values` selects."""
    return runner.build_configuration(values).choices[next(iter(values))].params


def list_workloads(runner, values):
    """Return the stages whose times add up to one run of a model, decoder, attack or defense."""
    (key, name), params = next(iter(values.items())), get_params(runner, values)

    def get_step_counts(*fields):
        return {
            f"{key}.{field}": getattr(params, field) for field in fields if hasattr(params, field)
        }

    if hasattr(params, "patience"):
        return [Workload(values, (), {"model.epochs": params.likely_steps}, stops_early=True)]
    if key in ("model", "decoder"):
        return [Workload(values, (), get_step_counts("epochs", "estimator_epochs"))]
    # Only G-FairAttack searches once per flip.
    step_counts = (
        get_step_counts("steps", "budget") if name == "gfair" else get_step_counts("steps")
    )
    if not (uncertainty_counts := get_step_counts("uncertainty_steps")):
        return [Workload(values, (key,), step_counts)]
    return [
        Workload(values, (key, "uncertainty"), uncertainty_counts),
        Workload(values | dict.fromkeys(uncertainty_counts, 1), (key,), step_counts),
    ]
