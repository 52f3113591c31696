# CaLE Table 4: the selected layers
title: The block that CaLE-A amplifies, counted from 0
model: llama2-7b,llama3.1-8b,llama3.2-3b,mistral-7b,gemma2-9b
method: cale_a
rows:
  - {label: Supervised, method.layer: supervised}
  - {label: Unsupervised, method.layer: unsupervised}
columns:
  - {label: CounterFact, dataset: counterfact, metric: layer}
  - {label: NQ, dataset: nq, metric: layer}
  - {label: NQ-Swap, dataset: nq_swap, metric: layer}
  - {label: SQuAD, dataset: squad, metric: layer}
  - {label: StrategyQA, dataset: strategyqa, metric: layer}
