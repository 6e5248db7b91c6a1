"""Everything that touches the GPU while tuning: test tensors, correctness checks and timing."""
