description: The encoders on a second language model, sentence-t5-large (Table 10)
seeds: 1-10
space:
  dataset: [cora, citeseer, pubmed, pokec_n]
  encoder: [shallow, vanilla, glem, simteg, fairtag]
  encoder.lm?: sentence-transformers/sentence-t5-large
  decoder: gcn
profiles:
  quick:
    include: lm_quick
    seeds: 1
  cpu:
    include: lm_cpu
    dataset: cora
    encoder.lm: google-t5/t5-small
