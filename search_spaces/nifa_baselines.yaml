# ray job submit -- python -m ray_fair.sweep nifa_baselines
description: NIFA against three edge attacks at the same budget (NIFA study, Tables 5 and 11)
seeds: 1-10
space:
  dataset: [pokec_z, pokec_n, dblp]
  model: gcn
  attack: [none, fagnn, fate, gfair, nifa]
profiles:
  quick: {include: node_quick, seeds: 1-2}
  cpu: {dataset: dblp, seeds: 1-3}
