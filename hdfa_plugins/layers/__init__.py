"""Multi-layer features: a network's last feature, with some earlier layers pooled beside it.

The last layer keeps what tells the training classes apart. Classes that arrive later also need what
earlier layers saw (Evci et al., "Head2Toe", ICML 2022; Ahrens et al., "Read Between the Layers",
TMLR 2024). `search` finds such layers in any network, and `reading` pools them.
"""
