"""Batched inference that computes each distinct activation once. See docs/architecture.md."""
