"""From source text to a binary in the disk cache."""
