"""Errors, hashing, file writes, locks, downloads and progress output. Imports no other subpackage."""
