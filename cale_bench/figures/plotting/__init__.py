"""The data of a chart, and the code that draws and saves it."""
