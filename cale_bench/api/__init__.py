"""The top-level operations. `cale_bench` exports the public ones, which docs/python-api.md describes."""
