"""Times the reference workloads beside CPU eager and PyTorch/XLA."""
