"""The innermost line of the user's own code, for each moment of a window.

`monitoring.py`, or `tracing.py` before Python 3.12, hears from the interpreter that a line begins or that a function is
entered or left. `sites.py` numbers the lines of what `project.py` takes for the user's, `log.py` notes the moments and
mutes hot loops, and `recorder.py` makes stretches of them. `pause.py` does the muting for `tracing.py`, and
`untraced.py`, the only one that imports torch, spares it the busiest library code.
"""
