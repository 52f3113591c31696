"""Metrics that give one prediction a score from 0 to 1."""
