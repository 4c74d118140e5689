"""A model of the step that can be run again with other durations.

1. `sample` chooses the steps to replay.
2. `queues` lines their GPU events up in streams, under the host's launches.
3. `waits` finds what each stream (`stream_waits`) and the host (`syncs`) waited for, and `launch_queue` how far the
   host can run ahead.
4. `graph` joins these into a `StepGraph`: the host is one chain of *moments*, and each stream a chain of events.
5. `overhead` says how much of the host's time was the profiler's, and `fit` corrects that by a measurement.
6. `changes` turns "this takes half as long" into the graph's `Durations`.
7. `network` runs the graph in a loop, until every round takes the same time.
8. `path` follows what held each round up, and `model` is what the rest of the package asks.

Times in the trace are integer nanoseconds, and durations floats.
"""
