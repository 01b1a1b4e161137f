# ray job submit -- python -m ray_fair.sweep nifa_main
description: Eight victims before and after NIFA (NIFA study, Tables 4, 10, 12 and 13)
seeds: 1-10
space:
  dataset: [pokec_z, pokec_n, dblp]
  model: [gcn, graphsage, appnp, sgc, gat, fairgnn, fairvgnn, fairsin]
  attack: [none, nifa]
profiles:
  quick: {include: node_quick, seeds: 1-2}
  cpu: {dataset: dblp, seeds: 1-3}
