"""Plumbing that knows nothing of the method."""
