"""What holds a GPU's memory: the allocator's blocks, each named by the tensors that lie in it.

A census runs no kernel and no collective, allocates nothing on the GPU, and keeps none of the job's objects.
"""
