"""The layers that replace or wrap those of a transformers model."""
