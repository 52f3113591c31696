# NQ-Swap under DCO's protocol: every row, with four few-shot examples
defaults: [_task, _self_]
_target_: cale_bench.tasks.dco.nq_swap_4shot.NQSwap4Shot
max_new_tokens: 12
skip_leading_newlines: true
