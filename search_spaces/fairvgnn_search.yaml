# ray job submit -- python -m ray_fair.sweep fairvgnn_search
description: Optuna search of FairVGNN's accuracy against its gaps, before and after NIFA
seeds: 1-3
search: optuna
trials: 48
objectives: {val_accuracy: max, val_delta_sp: min, val_delta_eo: min}
space:
  dataset: [pokec_z, pokec_n, dblp]
  model: fairvgnn
  attack: [none, nifa]
  model.eps: {low: 0.01, high: 1, log: true}
  model.lr: {low: 1e-4, high: 1e-2, log: true}
  model.d_epochs: [5, 10]
  model.g_epochs: [5, 10]
  model.c_epochs: [5, 10]
profiles:
  quick: {include: node_quick, seeds: 1-2, trials: 12}
  cpu: {dataset: dblp, trials: 24}
