"""Checks that user-defined hooks and decoders give the same outputs in any batch."""
