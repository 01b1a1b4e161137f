# ray job submit -- python -m ray_fair.sweep nifa_sensitivity
description: NIFA's settings and masking's, one at a time (in neither paper)
seeds: 1-10
space:
  dataset: [pokec_z, pokec_n, dblp]
  model: gcn
  attack: nifa
grids:
  - attack: [none, nifa]
  - attack.share: [0.0025, 0.005, 0.01, 0.02, 0.04]
  - attack.degree_factor: [0.5, 1, 2]
  - attack.k: [0.1, 0.25, 0.5, 0.75, 1]
  - attack.alpha: [0, 0.01, 0.1, 1]
  - attack.beta: [0, 1, 2, 4, 8, 16]
  - attack.pool: [labelled, train, all]
  # Masking with eta 0 is the run without a defense.
  - {defense: masking, defense.eta: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]}
profiles:
  quick: {include: node_quick, seeds: 1}
  cpu: {dataset: dblp, seeds: 1-3}
