"""The task for a user's file, and the validation of that file's columns and values."""
