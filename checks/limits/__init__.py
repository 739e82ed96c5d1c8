"""Tries each limit that the manual states. See `python -m checks.limits --help`."""
