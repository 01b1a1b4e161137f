"""Stage keys change only on purpose: a changed key makes users recompute their stored results.

After raising a version or adding a parameter, run this file with RAY_FAIR_PIN=1.
"""

import json
import os

from ray_fair.core.stages import list_ancestors
from ray_fair.data.sources import load_dataset
from ray_fair.spaces.keys import CATALOGS
from ray_fair.spaces.plan import plan_grid
from ray_fair.spaces.space import create_single_run_space
from tests.harness import SNAPSHOT_DIRECTORY

SNAPSHOT = SNAPSHOT_DIRECTORY / "stage_keys.json"
NODE = {"dataset": "synthetic_social", "model": "gcn"}
LINK = {"dataset": "synthetic_text", "encoder": "simteg", "decoder": "gcn"}
BASE_VALUES = {
    "model": NODE,
    "attack": NODE,
    "setting": NODE | {"attack": "nifa"},
    "defense": NODE | {"attack": "nifa"},
    "encoder": LINK,
    "decoder": LINK,
}


def compute_keys():
    stats = {name: load_dataset(name).stats for name in (NODE["dataset"], LINK["dataset"])}
    keys = {}
    for choice, base_values in BASE_VALUES.items():
        for name in CATALOGS[choice]:
            for protocol in ("strict", "paper"):
                values = base_values | {choice: name, "protocol": protocol}
                if values.get("encoder", "shallow") != "shallow":
                    values["encoder.lm"] = "tiny"
                space = create_single_run_space(values, 3)
                (run,) = plan_grid(space, lambda dataset: ("checksum", stats[dataset.name]))
                stages = [*list_ancestors([run.training])[1:], run.training]
                keys[f"{choice}={name} {protocol}"] = " ".join(
                    f"{stage.name}:{stage.key[:8]}" for stage in stages
                )
    return keys


def test_stage_keys_match_snapshot():
    keys = compute_keys()
    if os.environ.get("RAY_FAIR_PIN"):
        SNAPSHOT.write_text(json.dumps(keys, indent=1) + "\n")
    assert keys == json.loads(SNAPSHOT.read_text())
