"""Runs each workload with Stoker and with its peers, and prints a table. See `python -m benchmarks --help`."""
