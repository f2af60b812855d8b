"""Scripts written for CUDA, whose plans docs/estimates.md sets beside measurements."""
