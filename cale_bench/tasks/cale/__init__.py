"""The datasets of the CaLE paper, and the demo dataset that follows its protocol."""
