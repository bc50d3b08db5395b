"""The method itself, free of any training framework. Private: import from `hdfa_plugins`."""
