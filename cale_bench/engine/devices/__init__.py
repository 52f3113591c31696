"""Device selection, device memory, and the placement of a model on several GPUs."""
