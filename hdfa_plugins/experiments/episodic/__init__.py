"""Few-shot, open-set and zero-shot comparisons."""
