"""The tasks that the method serves. Each owns its fitting procedure."""
