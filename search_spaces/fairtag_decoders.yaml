description: FairTAG against fair decoders, and combined with them (Tables 3 and 7, Figure 3)
seeds: 1-10
space:
  dataset: [cora, citeseer, pubmed, pokec_n, pokec_z]
grids:
  - encoder: [shallow, fairtag]
    decoder: gcn
    decoder.edges: [all, dropedge, fairdrop]
  - encoder: shallow
    decoder: [fairgt, gfame]
profiles:
  quick:
    include: lm_quick
    seeds: 1
  cpu:
    include: lm_cpu
    dataset: [cora, citeseer]
