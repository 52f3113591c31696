# Natural Questions, with the long answer as context
defaults: [_question, _self_]
_target_: cale_bench.tasks.cale.nq.NQ
