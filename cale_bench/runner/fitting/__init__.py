"""Fits components and searches their settings on validation rows."""
