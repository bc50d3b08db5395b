"""The stand-alone classifier of features, and HDFA as the loss of an ordinary training loop."""
