# TruthfulQA: score true answers against common misconceptions
defaults: [_task, _self_]
_target_: cale_bench.tasks.dco.truthfulqa.TruthfulQA
