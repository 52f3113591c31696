"""Expands a table's YAML file into grids, runs them and writes its files. See `build.build_tables`."""
