# MuSiQue: multi-hop questions, direct or with reasoning, open or closed book
defaults: [_task, _self_]
_target_: cale_bench.tasks.dco.musique.MuSiQue
setting: direct_open_book  # or direct_closed_book, cot_open_book, cot_closed_book
max_new_tokens: 100
skip_leading_newlines: true
