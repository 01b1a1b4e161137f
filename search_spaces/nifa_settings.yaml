# ray job submit -- python -m ray_fair.sweep nifa_settings
description: NIFA as poisoning, evasion and true poisoning (NIFA study, Tables 6 and 14)
seeds: 1-10
space:
  dataset: [pokec_z, pokec_n, dblp]
  # The study left the three fair victims as future work.
  model: [gcn, graphsage, appnp, sgc, gat, fairgnn, fairvgnn, fairsin]
  attack: [none, nifa]
  setting: [poisoning, evasion, true_poisoning]
profiles:
  quick: {include: node_quick, seeds: 1}
  cpu: {dataset: dblp, seeds: 1-3}
