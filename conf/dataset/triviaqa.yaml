# TriviaQA: closed-book trivia
defaults: [_task, _self_]
_target_: cale_bench.tasks.dco.triviaqa.TriviaQA
max_new_tokens: 12
skip_leading_newlines: true
