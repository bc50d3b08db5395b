"""Which parts of the method earn its gain?"""
