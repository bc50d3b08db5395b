"""Does the classifier serve any features, classes and counts?"""
