# CaLE-A: amplify one block's output
_target_: cale_bench.methods.cale.Amplify
layer: supervised  # a 0-based block, supervised, unsupervised, paper_sup or paper_unsup
alpha: 5           # our assumption: the paper says only that the best factor is between 4 and 6
positions: all     # or last: from the last prompt token onward
site: block        # or attention, mlp: scale only that update, as in the paper's ablation
