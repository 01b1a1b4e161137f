"""The measured and the estimated seconds of every encoder on `synthetic_text`.

The language model is that of the `cpu` profile. Times are CPU seconds on one thread, summed over
an encoder's stages at full length. The estimate is in parentheses.
"""

from functools import partial

from benchmarks.options import create_parser
from benchmarks.timing import measure_seconds
from ray_fair.core.stages import list_ancestors
from ray_fair.core.yaml_loader import read_yaml
from ray_fair.data.sources import load_dataset
from ray_fair.link.encoders.catalog import ENCODERS
from ray_fair.pipelines import link_plan
from tests.conftest import ROOT
from tests.harness import InMemoryRunner


def select_encoder_values(name, profile):
    """Return the configuration of encoder `name`, with those keys of `profile` that it accepts."""
    keys = {f"encoder.{field}" for field in ENCODERS[name].params.model_fields}
    return {"encoder": name} | {key: value for key, value in profile.items() if key in keys}


def main():
    device = create_parser(__doc__).parse_args().device
    print(__doc__)
    runner = InMemoryRunner(load_dataset("synthetic_text"), link_plan, device=device)
    profile, seconds_by_key = read_yaml(ROOT / "search_spaces/shared/lm_cpu.yaml"), {}
    for name in ENCODERS:
        run = runner.plan(select_encoder_values(name, profile))
        stages = [stage for stage in list_ancestors([run]) if stage.entry]
        for stage in stages:
            if stage.key not in seconds_by_key:
                seconds_by_key[stage.key] = measure_seconds(
                    partial(runner.get_output, stage), warm_up=False
                )
        measured_seconds = sum(seconds_by_key[stage.key] for stage in stages)
        estimated_seconds = sum(stage.cost.seconds for stage in stages)
        print(f"| {name} | {measured_seconds:.0f} ({estimated_seconds:.0f}) |", flush=True)
    head_run = runner.plan(select_encoder_values("fairtag", profile) | {"decoder": "head"})
    print(f"| the head decoder | {measure_seconds(partial(runner.train, [head_run])):.2g} |")


if __name__ == "__main__":
    main()
