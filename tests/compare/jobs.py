"""Made jobs, played out by the one rule of collectives: each ends a fixed time after its last rank arrives.

Times are microseconds. A host launches each kernel as it starts.
"""

from tests.builders import MAIN, TraceBuilder

TRANSFER = 100
ELEMENTS = 250_000  # of four bytes
GEMM_SHAPES = [[512, 512], [512, 512]]


class MadeJob:
    def __init__(self, size, clocks=None):
        self.ranks = range(size)
        self.traces = [TraceBuilder(distributedInfo={"rank": rank, "world_size": size}) for rank in self.ranks]
        self.now = [0] * size
        self._clocks = clocks or {}  # how far each rank's is ahead
        self._began = [0] * size
        self._steps = 0

    def compute(self, rank, time, kernel="sgemm", op="aten::mm", inside=None, backward=False):
        trace, start = self.traces[rank], self.now[rank]
        if inside:
            trace.range(inside, start, 8)
        if backward:
            trace.node("MmBackward0", start, 8, seq=1, tid=MAIN)
        trace.op(op, start + 0.5, 4, dims=GEMM_SHAPES, seq=None if backward else 1)
        trace.kernel(kernel, start + 2, time - 2, launch=start + 1)
        self.now[rank] += time

    def all_compute(self, times, **how):
        for rank, time in enumerate(times):
            self.compute(rank, time, **how)

    def stall(self, rank, time, name):
        self.traces[rank].range(name, self.now[rank], time)
        self.now[rank] += time

    def _communicate(self, rank, end, name, members, group, description, elements=ELEMENTS, **more):
        record = {"Collective name": name, "In msg nelems": elements, "dtype": "Float", "Group size": len(members)}
        record |= {"Process Group Name": group, "Process Group Description": description}
        record |= {"Process Group Ranks": str(list(members)), **more}
        trace, start = self.traces[rank], self.now[rank]
        trace.kernel(
            "ncclDevKernel", start, end - start, correlation=trace.call("cudaLaunchKernel", start, 0), **record
        )
        trace.call("cudaStreamSynchronize", start, end - start)
        self.now[rank] = end

    def all_reduce(self, members=None, group="0", description="default_pg", **more):
        members = members or self.ranks
        end = max(self.now[rank] for rank in members) + TRANSFER
        for rank in members:
            self._communicate(rank, end, "allreduce", members, group, description, **more)

    def send(self, sender, receiver):
        end = max(self.now[sender], self.now[receiver]) + TRANSFER
        self._communicate(sender, end, "send", self.ranks, "0", "default_pg", **{"Dst Rank": receiver})
        self._communicate(receiver, end, "recv", self.ranks, "0", "default_pg", **{"Src Rank": sender})

    def end_step(self):
        for rank in self.ranks:
            self.traces[rank].step(self._steps, self._began[rank], self.now[rank] - self._began[rank])
        self._began = list(self.now)
        self._steps += 1

    def pause(self, times):
        """Between two steps, or before the first."""
        self.now = [now + time for now, time in zip(self.now, times, strict=True)]
        self._began = list(self.now)

    def data_parallel(self, *steps):
        """Each step lists its ranks' compute times."""
        for times in steps:
            self.all_compute(times)
            self.all_reduce()
            self.end_step()
        return self

    def write(self, folder, name="rank{}.json"):
        for rank, trace in enumerate(self.traces):
            for event in trace.events:
                event["ts"] += self._clocks.get(rank, 0)
            trace.write(folder / name.format(rank))
        return folder


def mesh(slow_rank=None, delay=0, clocks=None):
    """2 × 2: 1,000 of work and an all-reduce in (0, 1) or (2, 3), then 500 and one in (0, 2) or (1, 3)."""
    job = MadeJob(4, clocks)
    for _ in range(3):
        job.all_compute([1000] * 4, inside="module/block/layers.0")
        if slow_rank is not None:
            job.stall(slow_rank, delay, "slow_check")
        for group, members in enumerate([(0, 1), (2, 3)], 1):
            job.all_reduce(members, str(group), "mesh_tp")
        job.all_compute([500] * 4, inside="module/block/layers.1")
        for group, members in enumerate([(0, 2), (1, 3)], 3):
            job.all_reduce(members, str(group), "mesh_dp")
        job.end_step()
    return job


def pipeline(forward, micro_batches=2, clocks=None, order=None):
    """GPipe with blocking sends. Each stage's backward takes 2,000. `order` lists the stages' ranks."""
    job = MadeJob(len(forward), clocks)
    ranks = order or list(job.ranks)
    for _ in range(2):
        for is_backward, stages in ((False, ranks), (True, ranks[::-1])):
            for _ in range(micro_batches):
                for rank, following in zip(stages, [*stages[1:], None], strict=True):
                    job.compute(rank, 2000 if is_backward else forward[ranks.index(rank)], backward=is_backward)
                    if following is not None:
                        job.send(rank, following)
        job.all_reduce(elements=1)
        job.end_step()
    return job
