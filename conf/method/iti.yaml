# ITI: shift attention heads along truthful directions from linear probes on TruthfulQA
_target_: cale_bench.methods.iti.ITI
heads: null       # number of heads; null: 48, or half of the heads if the model has fewer than 96
strength: 15
direction: means  # the difference of the true and false means; or probe: the probe's weights
positions: last   # from the last prompt token onward; or all, as in the authors' checkpoints
