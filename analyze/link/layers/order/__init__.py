"""Infer layers from the order of the work alone. `infer.infer_layers` is the one way in.

The work is spelled as text, one letter for each op, so that string tools can find its structure. letters.py has the
legend. Take a decoder with three layers (the spaces are for reading only):

    e NGAG+ NGaG+ NGAG+ NGaG+ NGAG+ NGaG+ NG

That is an embedding; three times a norm, a GEMM, attention, a GEMM and a residual add, and then a norm, a GEMM, an
activation, a GEMM and an add (the MLP); and at last a norm and the output GEMM.

1. stretches.py spells the work, and splits it where the phase or step changes, and where a token is chosen. Here all
   is one forward stretch.
2. mixers.py finds a landmark in each layer: its mixer, the step in which tokens see each other. Here they are the
   three A's, at 3, 13 and 23. An MLP lies between each two, so each is in a layer of its own. A network with no mixer
   goes to residual.py or separable.py.
3. runs.py splits the landmarks into runs, one for each forward pass through a stack. Here no embedding lies between
   them, and no gap looks like the text's end followed by its start, so there is one run.
4. cuts.py finds where each layer begins. `eNG` comes before the first A, and the gap `G+NGaG+NG` between two A's ends
   in the same `NG`, after an add. So layers begin at 1, 11 and 21, and the last ends as the others do, at 31.
5. stacks.py takes runs that look alike as forward passes through one stack, and names it: `layers`, 0 to 2.
6. carry.py gives layers to checkpoint reruns, and to backward passes that are compiled or replayed.

Where any count would be a guess, a step raises `UnsureError` with the reason, and the report shows that.

Its limits: convolutional blocks among those with attention, as in MobileViT or a U-Net, are no layers of their own. A
model that numbers its attentions and MLPs separately gets another count than its configuration has. Two stacks of one
depth and width, after the same kind of work, count as one. A backward pass that `carry.py` must place gets no layers
without fused attention or with reruns among its attentions, and rough ones in a hybrid.
"""
