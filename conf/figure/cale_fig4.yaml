# CaLE Figure 4: the stability of supervised layer selection, and the score of the layer that KL selects
_target_: cale_bench.figures.sweeps.LayerSelection
model: llama2-7b
dataset: counterfact
method: cale_a
figure.trials: 20
figure.sizes: [10, 20, 50, 100, 200, 300, 400]  # sizes above validation= are dropped, and that size is added
