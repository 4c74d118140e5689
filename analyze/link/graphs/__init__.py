"""Give the kernels that a graph replays what a *reference trace* knows of them.

A reference holds the graph's capture, whose launch calls have ops and no kernels, or the same step run without graphs.

1. captured.py turns a capture's launch calls into GPU events, so that a reference is linked like any other trace.
2. nodes.py lists each distinct graph's kernels, and each reference's launches.
3. fits.py goes through the places that shortlist.py ranks first for a graph. At each, pairing.py pairs the graph's
   kernels with as many launches; search.py does that within a run without graphs.
4. sizes.py checks that the kernels' grids agree with the reference's shapes.
5. choice.py takes one of the places that fit for each replay, by batch size and by order.
6. matches.py and reference_ops.py copy what the reference knows into the trace's own tables.
"""
