"""Experiments that no command uses. The scripts beside this folder run them."""
