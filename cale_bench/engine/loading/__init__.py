"""Loads a checkpoint, or wraps a model that is already in memory, and verifies the result."""
