"""Choosing the fastest way to run a fused GEMM, and remembering the choice."""
