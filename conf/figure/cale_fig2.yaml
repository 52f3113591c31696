# CaLE Figure 2: the answer's log-probability by layer
_target_: cale_bench.figures.information.AnswerByLayer
model: [llama2-7b, llama3.1-8b, mistral-7b, gemma2-9b, llama3.2-3b]
dataset: counterfact
figure.similar_size: [llama2-7b, llama3.1-8b, mistral-7b, gemma2-9b]  # the models of panel (a)
figure.series: [llama2-7b, llama3.1-8b, llama3.2-3b]                  # the models of panel (b)
