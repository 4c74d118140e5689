"""What holds the GPU's memory, why a job ran out of it, and what would fit.

1. `blocks` pairs the allocator's events into blocks with lifetimes, and `shapes` infers their tensors.
2. `kinds` says what each block is, by its place among the `passes`, or by capture's census.
3. Where there is no census, `state` infers from the `weights` what was there before the recording.
4. `usage` joins these, and finds the peak. `growth` and `tables` read it.
5. `demand` has the blocks of one step, `changes` alters them as a change to the job would, and `limit` says what fits.
6. `failure` explains a request that ended the job, and `unfinished` completes the step that made it.

A *position* counts the allocator's events, which order what happens more finely than their times do. Sizes are bytes.
"""
