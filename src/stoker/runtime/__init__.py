"""Chunks of rows, and the threads and memory that move them. Nothing here knows an operator."""
