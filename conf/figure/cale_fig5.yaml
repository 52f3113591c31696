# CaLE Figure 5: the answer's log-probability by layer under CaLE-A, and KL on Known and Unknown rows
_target_: cale_bench.figures.information.MethodByLayer
model: [llama2-7b, llama3.1-8b, llama3.2-3b]
dataset: counterfact
method: cale_a
