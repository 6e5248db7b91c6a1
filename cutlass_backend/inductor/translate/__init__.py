"""Translates matched nodes into a Fusion."""
