# AdaCAD: cad, weighted at each step by the JSD between the distributions with and without the context
_target_: cale_bench.decoders.context_contrast.AdaCAD
floor: null          # minimum weight; null: 0.3 on xsum, else 0
edit_contrast: true  # the method also acts on the prompt without the context
