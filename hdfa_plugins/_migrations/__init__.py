"""All the code that reads what earlier releases stored.

`files` has the steps between the versions of each kind of file, and `state_dicts` the hook that
every stored module calls. Both describe past formats, so they spell out names and import none of
today's. `estimator` is the pretrained estimator that versions 2 and 3 hold.
"""
