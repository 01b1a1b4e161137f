# ray job submit -- python -m ray_fair.sweep fairtag_under_attack
description: Do FairTAG's embeddings withstand NIFA better than other encoders'? (in neither paper)
seeds: 1-10
space:
  dataset: [pokec_n, pokec_z]
  encoder: [shallow, vanilla, simteg, glem, fairtag]
  # A GCN blends a node's embedding with its neighbours'; GraphSAGE keeps it apart.
  model: [gcn, graphsage]
  attack: [none, nifa]
  setting: [poisoning, evasion]
profiles:
  quick: {include: [node_quick, lm_quick], model: graphsage, seeds: 1}
  cpu: {include: lm_cpu, dataset: synthetic_text, seeds: 1-2}
