"""The tasks. Each dataset has one module with its source, prompt, answer extraction and metrics."""
