"""Attention over the KV cache: a portable backend and a CUDA backend behind one interface."""
