description: Every example compared with a built-in method, on generated data
space:
  dataset.nodes: 200
grids:
  - dataset: synthetic_social
    model: [gcn, my_gnn.py:MyGNN, my_parity_gcn.py:ParityGCN, my_loop.py:train_parity_gnn]
    model.epochs: 20
    model.lr: 0.01
    model.hidden@MyGNN: 16
    attack: [none, my_attack.py:remove_inter_group_edges]
    defense@MyGNN: [none, my_defense.py:prune_dissimilar_edges]
  - dataset: synthetic_text
    decoder: [gcn, my_gnn.py:MyGNN, my_decoder.py:MeanAlignedDecoder]
    decoder.epochs: 20
    decoder.lr: 0.01
