"""Files that hold whole arrays, whose rows are read by position."""
