# Early exit: compute the logits from an intermediate block
_target_: cale_bench.methods.early_exit.EarlyExit
layer: supervised  # a 0-based block, supervised, unsupervised, paper_sup or paper_unsup
