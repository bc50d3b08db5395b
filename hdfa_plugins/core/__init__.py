"""The method itself, free of any task or framework."""
