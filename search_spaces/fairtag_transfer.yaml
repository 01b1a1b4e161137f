# ray job submit -- python -m ray_fair.sweep fairtag_transfer
description: Node classification on each encoder's embeddings, and three fair GNNs (FairTAG, Table 4)
seeds: 1-10
space:
  dataset: [pokec_n, pokec_z]
grids:
  - {model: mlp, encoder: [shallow, vanilla, simteg, glem, fairtag]}
  - {model: [fairvgnn, fairsin, fairgat], encoder: shallow}
profiles:
  quick: {include: [node_quick, lm_quick], seeds: 1}
  cpu: {include: lm_cpu, dataset: synthetic_text, seeds: 1-2}
