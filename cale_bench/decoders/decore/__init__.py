"""DeCoRe (Gema et al., arXiv 2410.18860)."""

from cale_bench.decoders.decore.decoder import Entropy, EntropyLite, Static

__all__ = ["Entropy", "EntropyLite", "Static"]
