# NQ-Swap: the context contradicts what the model knows
defaults: [_question, _self_]
_target_: cale_bench.tasks.cale.nq.NQSwap
