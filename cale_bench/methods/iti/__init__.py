"""Inference-Time Intervention (Li et al. 2023)."""

from cale_bench.methods.iti.method import ITI

__all__ = ["ITI"]
