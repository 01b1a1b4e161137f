# ray job submit -- python -m ray_fair.sweep depth_sweep
description: Fairness and oversmoothing by depth (NIFA study, Table 9 and Figures 3 to 10)
seeds: 1-10
space:
  dataset: [pokec_z, pokec_n, dblp]
  model: [gcn, graphsage, appnp, sgc, fairgnn]
  attack: [none, nifa]
  # From 0 to 12 layers more than the victim's own.
  model.layers: [2, 4, 6, 8, 10, 12, 14]
  model.layers@appnp: [1, 3, 5, 7, 9, 11, 13]
  model.layers@sgc: [1, 3, 5, 7, 9, 11, 13]
profiles:
  quick:
    include: node_quick
    seeds: 1
    model.layers: [2, 4]
    model.layers@appnp: [1, 3]
    model.layers@sgc: [1, 3]
  cpu: {dataset: dblp, seeds: 1-3}
