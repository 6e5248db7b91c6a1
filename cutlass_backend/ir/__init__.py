"""What to compute: frozen, serialisable values and their reference semantics."""
