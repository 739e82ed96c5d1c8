"""What this machine offers: cores and memory."""
