"""The benchmarks of the DCO paper."""
