"""Runs compiled graphs again after a script has ended, to time them."""
