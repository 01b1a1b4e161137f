"""The plain PyG reference implementation of each value of `model`."""

from tests.oracles import fair_victims, plain_victims

REFERENCES = {
    "gcn": plain_victims.GCN,
    "graphsage": plain_victims.GraphSAGE,
    "appnp": plain_victims.APPNPModel,
    "sgc": plain_victims.SGC,
    "gat": plain_victims.GAT,
    "mlp": plain_victims.MLP,
    "fairgnn": fair_victims.FairGNN,
    "fairvgnn": fair_victims.FairVGNN,
    "fairsin": fair_victims.FairSIN,
    "fairgat": plain_victims.FairGAT,
}
