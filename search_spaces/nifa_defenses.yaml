# ray job submit -- python -m ray_fair.sweep nifa_defenses
description: Masking and Antidote against every attack (NIFA study, Tables 7, 8, 15 and 16)
seeds: 1-10
space:
  dataset: [pokec_z, pokec_n, dblp]
  model: [gcn, graphsage, appnp, sgc]
grids:
  - {attack: none}
  - {attack: nifa, defense: [none, masking, antidote]}
  - {attack: nifa, setting: evasion, defense: [none, antidote]}
  - {model: gcn, attack: [fagnn, fate, gfair, nifa], defense: [none, masking, antidote, both]}
profiles:
  quick: {include: node_quick, seeds: 1}
  cpu: {dataset: dblp, seeds: 1-3}
