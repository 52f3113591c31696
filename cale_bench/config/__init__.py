"""Builds grids from YAML files and overrides. The CLI and the API both use `composer.Composer`."""
