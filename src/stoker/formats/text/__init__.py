"""CSV, JSON Lines and plain text."""
