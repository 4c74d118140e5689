"""Work that a usual step does not have: warm-up, evaluation, saving a checkpoint, and restarting a loader.

`warmup` and `phases` find it on the host, with the help of `signs`. `usual` gives its cost, and the step without it.
"""
