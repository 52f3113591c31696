# DCO: the orthogonality of the heads' outputs, and each head's gate
_target_: cale_bench.figures.heads.Heads
model: llama3-8b-instruct
dataset: nq_swap_4shot
method: dco
limit: 200
