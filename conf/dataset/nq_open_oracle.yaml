# NQ-Open, open book: each question with its gold passage
defaults: [_task, _self_]
_target_: cale_bench.tasks.dco.nq_open.OpenBook
max_new_tokens: 12
skip_leading_newlines: true
