# DoLa: contrast with the most different layer of the lower half
_target_: cale_bench.decoders.dola.DoLa
half: low
divergence: reversed  # as in the authors' code; or jsd, as in the paper
plausibility: 0.1
