"""Rewrites of the joint graph, before it is cut into a forward and a backward one. They are not raced."""
