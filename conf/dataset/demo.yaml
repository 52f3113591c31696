# 400 model-written knowledge conflicts and controls; needs no download
defaults: [_question, _self_]
_target_: cale_bench.tasks.cale.demo.Demo
