"""Lazy prediction, a partition at a time."""
