"""Conversion between text and token ids, and the checks of a tokenizer."""
