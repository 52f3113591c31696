# Activation Decoding: prefer tokens that few positions of the prompt activate
_target_: cale_bench.decoders.activation.ActivationDecoding
weight: 0.5
layer: null       # a 0-based block; null: 23 on the papers' models, else three quarters of the depth
plausibility: 0.1
choices: authors  # entropy over prompt and choice, not renormalised; or renormalised, over the prompt alone
