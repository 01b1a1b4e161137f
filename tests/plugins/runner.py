"""Configurations of the example methods, and a runner that computes them in memory."""

from ray_fair.spaces.plan import plan_grid
from ray_fair.spaces.space import create_single_run_space
from tests.conftest import ROOT
from tests.harness import InMemoryRunner
from tests.node.factories import make_dataset

EXAMPLES_DIRECTORY = ROOT / "examples"
SHORT_TRAINING = {"model.epochs": 6, "model.lr": 0.03}
PYG_MODEL = {"model": f"{EXAMPLES_DIRECTORY}/my_gnn.py:MyGNN", "model.hidden": 8, **SHORT_TRAINING}
LOOP_MODEL = {"model": f"{EXAMPLES_DIRECTORY}/my_loop.py:train_parity_gnn", **SHORT_TRAINING}
NODE_MODEL = {
    "model": f"{EXAMPLES_DIRECTORY}/my_parity_gcn.py:ParityGCN",
    "model.hidden": 8,
    **SHORT_TRAINING,
}
PACKAGE_MODEL = {
    "model": "torch_geometric.nn:GIN",
    "model.hidden_channels": 8,
    "model.num_layers": 2,
    **SHORT_TRAINING,
}
ATTACK = {"attack": f"{EXAMPLES_DIRECTORY}/my_attack.py:remove_inter_group_edges"}
DEFENSE = {"defense": f"{EXAMPLES_DIRECTORY}/my_defense.py:prune_dissimilar_edges"}
NETWORK_DECODER = {
    "decoder": f"{EXAMPLES_DIRECTORY}/my_decoder.py:MeanAlignedDecoder",
    "decoder.epochs": 15,
}

NET_SOURCE = """
class Net(torch.nn.Module):
    def __init__(self, in_channels, out_channels, cached=False):
        super().__init__()
        self.conv = GCNConv(in_channels, out_channels, cached=cached)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)
"""


class PluginRunner(InMemoryRunner):
    def __init__(self, dataset=None):
        super().__init__(dataset or make_dataset(), planner=None)

    def plan(self, values, seed=1):
        space = create_single_run_space({"dataset": "synthetic_social", **values}, seed)
        (run,) = plan_grid(space, lambda _: (self.dataset.checksum, self.dataset.stats))
        return run.training


def get_scores(outcome, prefix=("val_", "test_")):
    assert outcome.error is None
    return {k: v for k, v in outcome.metrics.items() if k.startswith(prefix) and v == v}
