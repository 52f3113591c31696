"""Runs grids of cells: selects rows, fits components, generates samples, scores them and stores them."""
