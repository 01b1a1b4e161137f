description: FairTAG against four other encoders, with GCN and GAT (Tables 1, 2 and 6, Figure 1)
seeds: 1-10
space:
  dataset: [cora, citeseer, pubmed, pokec_n, pokec_z]
  encoder: [shallow, vanilla, glem, simteg, fairtag]
  decoder: [gcn, gat]
profiles:
  quick:
    include: lm_quick
    seeds: 1
  cpu:
    include: lm_cpu
    dataset: [cora, citeseer]
