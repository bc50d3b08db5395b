"""Class-incremental comparisons."""
