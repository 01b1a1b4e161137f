# ray job submit -- python -m ray_fair.sweep nifa_ablation
description: NIFA without each of its three parts (NIFA study, Figure 2)
seeds: 1-10
space:
  dataset: [pokec_z, pokec_n, dblp]
  model: gcn
  attack: [none, nifa_u, nifa_h, nifa_i, nifa]
profiles:
  quick: {include: node_quick, seeds: 1-2}
  cpu: {dataset: dblp, seeds: 1-3}
