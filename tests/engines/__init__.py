"""Tests that run the real engines, in environments of their own: make test-engines."""
