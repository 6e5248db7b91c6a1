"""From a kernel's spec to its source text."""
