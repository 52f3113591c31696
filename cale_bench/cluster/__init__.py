"""Runs a command as Slurm jobs. See docs/multi-gpu.md."""
