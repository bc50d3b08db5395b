"""The plugin's procedure, for a network that trains on one experience after another.

It knows nothing of Avalanche, and reads features through the `Feed` that the adapter gives it.
Start at `procedure`, which holds what lasts between experiences. `rehearsal` has a training step's
losses, `consolidation` the pass after an experience, and `paper_stages` the paper's way of doing
both.
"""
