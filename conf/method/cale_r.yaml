# CaLE-R: add one block's output to the outputs of the next blocks
_target_: cale_bench.methods.cale.Residual
layer: supervised  # a 0-based block, supervised, unsupervised, paper_sup or paper_unsup
span: 4            # our assumption: it matches a factor of 5
positions: all     # or last: from the last prompt token onward
