"""Benchmarks of vLLM on the device: make bench-serving."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
