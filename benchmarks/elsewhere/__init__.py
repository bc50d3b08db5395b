"""Does the augmentation help outside open environments?"""
