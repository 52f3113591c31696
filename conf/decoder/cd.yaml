# Contrastive decoding: ln p - ln q, among plausible tokens
_target_: cale_bench.decoders.context_contrast.CD
plausibility: 0.1    # a token's minimum probability, as a fraction of the top probability
edit_contrast: true  # the method also acts on the prompt without the context
