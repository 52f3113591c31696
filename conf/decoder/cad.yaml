# Context-aware decoding: (1 + weight) ln p - weight ln q
_target_: cale_bench.decoders.context_contrast.CAD
weight: 0.5
edit_contrast: true  # the method also acts on the prompt without the context
