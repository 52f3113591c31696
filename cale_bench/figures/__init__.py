"""Measures, draws and writes the figures that `figure=` names. See `build.build_figures`."""
