"""Few-shot and open-set episodes."""
