# CounterFact: complete a fact that the context has just stated
defaults: [_question, _self_]
_target_: cale_bench.tasks.cale.counterfact.CounterFact
keep_lead_in: false  # keep the unrelated first sentence of each paraphrase
