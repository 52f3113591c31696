# DeCoRe: contrast with the model's retrieval heads masked, weighted by the entropy
_target_: cale_bench.decoders.decore.Entropy
heads: null    # number of heads to mask; null: 50, or half of the heads if the model has fewer than 100
mask: query    # as in the authors' code; or output, as in the paper
ranking: auto  # the authors' list for the two Llama 3 models, else detected
# The size of retrieval head detection. The authors use 3 needles, 20 lengths up to 5000 tokens, and 10 depths.
needles: 3
lengths: 5
max_length: 1000
depths: 4
