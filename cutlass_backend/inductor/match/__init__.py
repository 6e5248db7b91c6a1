"""Decides which nodes one kernel could compute."""
