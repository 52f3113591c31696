# The unmodified model
_target_: cale_bench.methods.base.Method
