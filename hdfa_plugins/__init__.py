"""Hyperbolic Dual Feature Augmentation."""
