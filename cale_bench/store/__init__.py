"""The output directory: run records, samples, journals and table manifests. Imports no torch."""
