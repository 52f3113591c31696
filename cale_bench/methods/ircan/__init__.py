"""IRCAN (Shi et al. 2024)."""

from cale_bench.methods.ircan.method import IRCAN

__all__ = ["IRCAN"]
