# SQuAD 1.1
defaults: [_question, _self_]
_target_: cale_bench.tasks.cale.squad.SQuAD
