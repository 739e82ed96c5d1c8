"""Models as pipeline stages, on machines with little memory."""
