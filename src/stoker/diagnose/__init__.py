"""Says whether input is the bottleneck, where, and what to do."""
