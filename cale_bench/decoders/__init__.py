"""Decoders, which turn next-token log-probabilities into scores. Importing one does not import torch."""
