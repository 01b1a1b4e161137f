# ray job submit -- python -m ray_fair.sweep fairvgnn_grid
description: FairVGNN before and after NIFA, over ε and its three phases (NIFA study, Table 17)
seeds: 1-10
space:
  dataset: [pokec_z, pokec_n, dblp]
  model: fairvgnn
  attack: [none, nifa]
  model.eps: [0.01, 0.1, 1]
  model.d_epochs: [5, 10]
  model.g_epochs: [5, 10]
  model.c_epochs: [5, 10]
profiles:
  quick: {include: node_quick, seeds: 1-3}
  cpu: {dataset: dblp}
