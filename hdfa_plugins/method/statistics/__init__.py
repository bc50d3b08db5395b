"""What is remembered of a class, and the space in which it is held."""
