"""How well are classes learned as they arrive?"""
