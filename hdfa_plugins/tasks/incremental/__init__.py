"""Classes that keep arriving."""
