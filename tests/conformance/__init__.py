"""Runs PyTorch's own test databases on the device against the CPU."""
