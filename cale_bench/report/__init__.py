"""Statistics, tables and their output formats, computed from stored runs. Imports no torch."""
