"""A stored classifier at work: features from images, evaluation and its report, and export."""
