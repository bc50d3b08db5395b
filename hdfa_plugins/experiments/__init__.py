"""Runners, baselines and backbones behind the commands. Private."""
