"""A long run under kills, storage faults and restarts. See `python -m checks.soak --help`."""
