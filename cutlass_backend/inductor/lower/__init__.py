"""Replaces each region that we won with our op, and lowers that op to a call in Inductor's generated code."""
