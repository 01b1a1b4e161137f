# ray job submit -- python -m ray_fair.sweep fairtag_search
description: FairTAG's whole search space (Table 12), validation AUC against the dyadic parity gap
seeds: 1-10
search: optuna
trials: 40
objectives: {val_auc: max, val_dp_m: min}
space:
  dataset: cora
  encoder: fairtag
  encoder.lr: [0.001, 0.0001]
  encoder.epochs: [5, 10]
  encoder.gamma: [0.2, 0.3, 0.4]
  encoder.beta: [0.1, 0.3]
  encoder.lambda: [10, 30]
  decoder: gcn
  decoder.lr: [0.001, 0.0001]
  decoder.epochs: [500, 1000]
profiles:
  quick:
    include: lm_quick
    seeds: 1
    trials: 4
    encoder.gamma: 0.3
    encoder.lambda: 10
    decoder.epochs: [25, 50]
  cpu:
    include: lm_cpu
    seeds: 1-2
    trials: 16
    encoder.lr: [0.001, 0.0001]
    encoder.epochs: [1, 2]
    decoder.epochs: [200, 400]
