"""The user's own code. Worker processes import it, so it imports nothing of the harness or of any loader."""
