# A small synthetic graph, with narrow models and few steps. It checks that a space runs, and its
# numbers mean nothing.
dataset: synthetic_social
dataset.nodes: 400
dataset.features: 32
model.epochs: 20
model.lr: 0.01
model.hidden: 16
model.estimator_epochs: 20
model.m_epochs: 2
attack.hidden: 16
attack.samples: 4
attack.uncertainty_steps: 10
attack.uncertainty_lr: 0.01
attack.rounds: 2
attack.steps: 10
attack.lr: 0.05
defense.hidden: 16
defense.samples: 4
defense.uncertainty_steps: 10
defense.uncertainty_lr: 0.01
defense.rounds: 2
defense.steps: 10
defense.lr: 0.05
