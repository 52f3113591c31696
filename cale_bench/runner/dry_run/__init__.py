"""Estimates the remaining work of a command without loading weights."""
