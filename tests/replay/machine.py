"""A host and its streams, by CUDA's rules and nothing else. It runs a program, and can write the trace of that run.

It shares no code with the replay, so that the steps that it measures are an independent answer. Times are microseconds.
"""

import random
from collections import defaultdict

from tests.builders import TraceBuilder

CALL, LATENCY, GAP = 4, 3, 1
QUEUE_DEPTH = 1024
STREAMS = {"encode": 7, "prefetch": 13, "reduce": 17}


class Machine:
    """`records` is None, "waiter" as torch 2.11 writes them, "source" with the awaited stream, or "events"."""

    def __init__(self, records=None, gpu=None, host=None):
        self.trace, self.records = TraceBuilder(), records
        self.gpu_factors, self.host_factors = gpu or {}, host or {}
        self.now = 0
        self.free = defaultdict(int)
        self.ends = defaultdict(list)
        self.events = {}

    def host(self, name, dur):
        dur *= self.host_factors.get(name, 1)
        self.trace.range(name, self.now, dur)
        self.now += dur

    def launch(self, name, stream, dur):
        began, queued = self.now, self.ends[stream]
        self.now = max(began + CALL, queued[-QUEUE_DEPTH] if len(queued) >= QUEUE_DEPTH else 0)
        start = max(self.now + LATENCY, self.free[stream] + GAP)
        dur *= self.gpu_factors.get(name, 1)
        self.trace.range(name, began, self.now - began)
        correlation = self.trace.call("cudaLaunchKernel", began, self.now - began)
        self.trace.kernel("spin", start, dur, stream=stream, correlation=correlation)
        self.free[stream] = start + dur
        queued.append(start + dur)

    def record(self, event, stream):
        correlation = self._call("cudaEventRecordWithFlags")
        self.events[event] = stream, self.free[stream], correlation
        if self.records == "events":
            ids = {"device": 0, "stream": stream, "correlation": correlation, "event_id": event}
            self.trace.event("cuda_event", "cudaEvent", self.free[stream], 0.001, stream, 0, **ids)

    def wait_event(self, stream, event):
        self._sync_record("Stream Wait Event", self._call("cudaStreamWaitEvent"), stream, event)
        self.free[stream] = max(self.free[stream], self.events[event][1])

    def wait_stream(self, stream, other):
        self.record(0, other)
        self.wait_event(stream, 0)

    def sync_event(self, event):
        if event in self.events:
            self._sync_record("Event Sync", self._call("cudaEventSynchronize", self.events[event][1]), -1, event)

    def sync_stream(self, stream):
        self._sync_record("Stream Sync", self._call("cudaStreamSynchronize", self.free[stream]), stream)

    def sync_device(self):
        self._sync_record("Context Sync", self._call("cudaDeviceSynchronize", max(self.free.values())), -1)

    def _call(self, name, until=0):
        began, self.now = self.now, max(self.now, until) + CALL
        return self.trace.call(name, began, self.now - began)

    def _sync_record(self, name, correlation, stream, event=None):
        if not self.records:
            return
        args = {"device": 0, "stream": stream, "correlation": correlation}
        if event is not None:
            source, _, recorded = self.events[event] if self.records == "source" else (-1, 0, -1)
            args |= {"wait_on_stream": source, "wait_on_cuda_event_record_corr_id": recorded}
            args["wait_on_cuda_event_id"] = event
        self.trace.event("cuda_sync", name, self.now - 1, 1, stream, 0, **args)

    def step(self, program, number=None):
        """Returns when the host and all streams are done with it."""
        began = self.now
        for action, *arguments in program:
            getattr(self, action)(*arguments)
        if number is not None:
            self.trace.step(number, began, self.now - began)
        return max(self.now, *self.free.values())


def traced(program, records=None, steps=3, **header):
    """Its trace, from an idle GPU on. The step without the profiler is the same, since this one costs nothing."""
    machine = Machine(records)
    for number in range(steps):
        machine.step(program, number)
    machine.trace.header |= header or {"kinetoscope": {"format": 1, "unprofiled_step_us": steady_step(program)}}
    return machine.trace


def steady_step(program, gpu=None, host=None):
    machine = Machine(gpu=gpu, host=host)
    ends = [machine.step(program) for _ in range(12)]
    return (ends[-1] - ends[-5]) / 4


def random_program(seed, streams=3):
    """Kernels, host work, waits and syncs of a few milliseconds, in any order. It ends by waiting for all streams."""
    dice, names = random.Random(seed), list(STREAMS)[:streams]
    program = [("launch", name, STREAMS[name], dice.uniform(2000, 7000)) for name in names * (15 // streams)]
    program += [("host", name, dice.uniform(2000, 7000)) for name in ("prepare", "log") * 3]
    program += [("wait_stream", *(STREAMS[name] for name in dice.sample(names, 2))) for _ in range(7)]
    program += [("sync_stream", STREAMS[dice.choice(names)]) for _ in range(dice.randrange(3))]
    dice.shuffle(program)
    return [*program, *(("wait_stream", 7, STREAMS[name]) for name in names[1:]), ("sync_stream", 7)]
