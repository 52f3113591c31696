"""The `cale-bench` command: parses the command line, calls the library and prints the results."""
