"""Workloads, checks and timers for bench.py, bench_decoders.py and gpu_check.py.

A peer is an implementation that cale-bench is compared with: lm-eval, or a loop written with transformers.
The `real_*` modules, `command_check` and `random_checkpoint` need all of cale-bench's dependencies. The other
modules need only torch and transformers.
"""
