"""Distributions, losses, the inner loop and the readout: what all engines share."""
