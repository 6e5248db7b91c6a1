"""Edits that come before matching."""
