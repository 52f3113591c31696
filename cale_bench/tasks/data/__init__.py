"""File readers, and the loading, splitting and sampling of rows, for all datasets."""
