"""The estimator whose flows were meta-trained once, and ship with the package."""
