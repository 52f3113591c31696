# XSum: summarise an article in one sentence
defaults: [_task, _self_]
_target_: cale_bench.tasks.dco.xsum.XSum
max_new_tokens: 128
# Hub ids or directories; null skips the metric. A non-default model's scores get a different metric name.
bertscore_model: microsoft/deberta-xlarge-mnli
bertscore_layer: null  # null: the layer that bert-score recommends, which is 40 for this model
factkb_model: bunsenfeng/FactKB
