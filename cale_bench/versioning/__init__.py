"""Versions of a user's modules and of the files that settings name.

`core.component` builds cache keys from them.
Every module here must be valid Python 3.12, and must not import torch or numpy.
"""
