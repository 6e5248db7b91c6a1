"""Loading kernels and calling them."""
