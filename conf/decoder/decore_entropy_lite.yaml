# DeCoRe against a smaller model with its own retrieval heads masked
defaults: [decore_entropy, _self_]
_target_: cale_bench.decoders.decore.EntropyLite
amateur: null    # a name, hub id or directory; null: the value of model.amateur
