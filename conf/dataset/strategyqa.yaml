# StrategyQA: yes or no, from evidence paragraphs
defaults: [_question, _self_]
_target_: cale_bench.tasks.cale.strategyqa.StrategyQA
verdict: auto         # first_word or sentence; auto: sentence under a chat template
max_new_tokens: null  # null: 4 for first_word, and 32 for sentence
