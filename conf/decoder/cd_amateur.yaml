# Contrastive decoding against a smaller model: ln p - weight ln q
_target_: cale_bench.decoders.amateur.AmateurCD
amateur: null    # a name, hub id or directory; null: the value of model.amateur
weight: 0.5      # as in DeCoRe's experiments; the original method has weight 1 and plausibility 0.1
plausibility: 0
