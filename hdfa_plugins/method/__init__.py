"""The method: statistics in, distributions out, and a classifier fitted to them."""
