# CaLE Table 2: supervised and unsupervised layer selection
title: Exact match on CounterFact, by how the layer is chosen
model: llama2-7b,llama3.1-8b,llama3.2-3b
models: across
dataset: counterfact
rows:
  - {label: CaLE-R (supervised), method: cale_r, method.layer: supervised}
  - {label: CaLE-R (unsupervised), method: cale_r, method.layer: unsupervised}
  - {label: CaLE-A (supervised), method: cale_a, method.layer: supervised}
  - {label: CaLE-A (unsupervised), method: cale_a, method.layer: unsupervised}
columns:
  - {label: Total, metric: em, dataset.subset: total}
  - {label: Unknown, metric: em, dataset.subset: unknown}
  - {label: Known, metric: em, dataset.subset: known}
