# COIECD: contrast only where the top tokens are close
_target_: cale_bench.decoders.context_contrast.COIECD
weight: 1
ratio: 4             # tokens within this factor of the top probability are contrasted
edit_contrast: true  # the method also acts on the prompt without the context
