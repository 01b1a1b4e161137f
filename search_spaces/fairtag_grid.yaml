# ray job submit -- python -m ray_fair.sweep fairtag_grid
description: FairTAG's γ, β and λ, with a GCN decoder
seeds: 1-10
space:
  dataset: cora
  encoder: fairtag
  encoder.gamma: [0.2, 0.3, 0.4]
  encoder.beta: [0.1, 0.3]
  encoder.lambda: [10, 30]
  decoder: gcn
profiles:
  quick: {include: lm_quick, seeds: 1, encoder.gamma: 0.3, encoder.lambda: 10}
  cpu: {include: lm_cpu}
