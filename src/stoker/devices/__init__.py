"""Delivers batches to accelerators, and runs the tail of a pipeline there."""
