"""How well are episodes of few samples, or of none, classified?"""
