description: FairTAG without each of its parts, and by γ, β and λ (Tables 8 and 11, Figures 4 and 5)
seeds: 1-10
space:
  dataset: [cora, citeseer, pubmed, pokec_n]
  encoder: fairtag
  decoder: gcn
grids:
  - encoder: [fairtag, fairtag_no_anpo, fairtag_no_fsed]
  - decoder: head
  - dataset: [cora, pokec_n]
    encoder.gamma: [0.1, 0.2, 0.3, 0.4, 0.5, 1]
  - dataset: [cora, pokec_n]
    encoder.beta: [0.1, 0.3, 0.5]
  - dataset: [cora, pokec_n]
    encoder.lambda: [0, 10, 30]
profiles:
  quick:
    include: lm_quick
    seeds: 1
    encoder.gamma@fairtag: 0.3
    encoder.beta@fairtag@gcn: [0.1, 0.3]
    encoder.lambda@fairtag: 10
  cpu:
    include: lm_cpu
    dataset: cora
