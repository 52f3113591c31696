# IFEval: follow instructions that code can verify
defaults: [_task, _self_]
_target_: cale_bench.tasks.dco.ifeval.IFEval
max_new_tokens: 1280
