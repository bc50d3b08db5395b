"""HDFA as an Avalanche plugin. Importing this imports Avalanche, which takes some seconds."""

from hdfa_plugins.avalanche._plugin import HDFAPlugin

__all__ = ["HDFAPlugin"]
