"""Data parallelism on one machine: each worker process has a replica of the model. See docs/multi-gpu.md."""
