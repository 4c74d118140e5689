"""What holds the GPU's memory, why a job ran out of it, and what would fit.

1. `blocks` pairs the allocator's events into blocks with lifetimes, and `shapes` infers their tensors.
2. `kinds` says what each block is, by its place among the `passes`, or by capture's census.
3. Where there is no census, `state` infers from the `weights` what was there before the recording.
4. `usage` joins these, and finds the peak. `growth`, `tables`, `fullest_step` and `device` read it.
5. `demand` has the blocks of one step with their `roles`, and `changes` alters them as a change to the job would.
6. `failure` has a request that ended the job. `difference` or else `unfinished` sizes the step that made it.
7. `outlook` holds a demand against the `limit`, and `figures` puts it all into the summary and the verdict.

A *position* counts the allocator's events, which order what happens more finely than their times do. Sizes are bytes.
"""
