"""HDFA as a scikit-learn classifier."""

from hdfa_plugins.sklearn._classifier import HDFAClassifier

__all__ = ["HDFAClassifier"]
