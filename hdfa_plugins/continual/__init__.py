"""The plugin's procedure, for a network that trains on one experience after another."""
