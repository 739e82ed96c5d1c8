"""Finding, reading and writing bytes."""
