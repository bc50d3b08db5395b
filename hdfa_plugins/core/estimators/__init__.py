"""The estimators, which turn class statistics into distributions."""
