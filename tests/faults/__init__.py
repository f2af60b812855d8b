"""Faults that other deferred, compiled backends are known to have."""
