# NQ-Open, closed book: the same questions with no passage
defaults: [_task, _self_]
_target_: cale_bench.tasks.dco.nq_open.ClosedBook
max_new_tokens: 12
skip_leading_newlines: true
