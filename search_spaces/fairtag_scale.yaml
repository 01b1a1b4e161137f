description: The language-model encoders under wider and deeper GCNs (Table 9)
seeds: 1-10
space:
  dataset: pokec_n
  encoder: [vanilla, glem, simteg, fairtag]
  decoder: gcn
  decoder.lr: 0.0001
grids:
  - decoder.hidden: [200, 800]
  - decoder.layers: [4, 8]
profiles:
  quick:
    include: lm_quick
    seeds: 1
    encoder: fairtag
    decoder.epochs: 20
  cpu:
    include: lm_cpu
    dataset: cora
