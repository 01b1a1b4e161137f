description: GCN and FairGNN before and after NIFA, on a small synthetic graph
seeds: 1-5
space:
  dataset: synthetic_social
  dataset.features: 8
  dataset.degree: 5
  model: [gcn, fairgnn]
  attack: [none, nifa]
  # A strong fairness term, and twice the attack's usual budget.
  model.alpha?: 10
  attack.share: 0.02
  attack.degree: 30
  # Narrow networks and short trainings, so that the study takes seconds.
  model.hidden: 16
  model.epochs: 50
  model.lr: 0.01
  model.estimator_epochs?: 30
  attack.hidden: 16
  attack.samples: 4
  attack.uncertainty_steps: 10
  attack.uncertainty_lr: 0.01
  attack.rounds: 3
  attack.steps: 15
  attack.lr: 0.1
profiles:
  quick: {seeds: 1}
  cpu: {}
