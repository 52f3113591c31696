# IRCAN: amplify the MLP neurons with the highest context attribution
_target_: cale_bench.methods.ircan.IRCAN
neurons: null   # number of neurons; null, here and for boost: searched on validation rows
boost: null
search: coarse  # 28 trials; or full, the authors' 304
steps: 20       # number of steps of integrated gradients
examples: null  # number of validation rows for the attribution; null: all
