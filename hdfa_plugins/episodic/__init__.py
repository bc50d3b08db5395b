"""Few-shot, open-set and zero-shot episodes, on features."""
