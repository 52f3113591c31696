"""Definitions that methods, decoders, tasks and the engine share. Imports no torch."""
