"""The kernels that a step would run after a change to the whole job, such as autocast or compiling.

Such changes do not multiply: a compiler fuses the casts that autocast adds, and chooses a layout itself. So each is an
`Edit` of one table, and the edits are made in a fixed order.

1. `kernels` lists the replayed steps' launches with their sizes, and `speeds` says how long such work takes.
2. `precision` (with `dataflow`), `padding`, `attention`, `layout`, `compiler`, `batch` and `device` have the edits.
3. `model` makes them, and turns the table into a `Change` to the replay.

No edit foresees that a library takes another path under a graph or the compiler, or cuDNN another kernel in bf16: one
speech model's convolutions were three times as slow in bf16 as in TF32.
"""
