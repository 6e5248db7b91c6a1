"""Turns each GEMM into a task for the tuner: the ways to take it, what each costs, and Inductor's code to race."""
