"""A model's settings and files, and checks of their contents. Imports no torch."""
