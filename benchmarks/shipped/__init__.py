"""Meta-training of the estimator's weights that ship with the package."""
