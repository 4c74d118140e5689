"""What a trace says outside its events. These are structs, since a dataclass takes a millisecond to declare."""

import re
from itertools import pairwise

from msgspec import Struct, field

OUT_OF_MEMORY = "OutOfMemoryError"  # as `stopped_by` has it


class Device(Struct, frozen=True):
    id: int | None = None
    name: str = ""
    capability: str | None = None
    processors: int | None = None
    memory_bytes: int | None = None
    is_amd: bool = False

    @property
    def generation(self) -> int | None:
        """The first number of its capability."""
        return int(self.capability.partition(".")[0]) if self.capability else None


class ProcessGroup(Struct, frozen=True):
    name: str | None = None
    description: str | None = None
    backend: str | None = None
    size: int | None = None
    ranks: list[int] = field(default_factory=list)


class CompiledCall(Struct, frozen=True):
    """One kernel call in the code that Inductor generated."""

    op: str  # as the profiler names it
    module: str | None  # its path
    is_fused: bool  # it serves other modules too
    is_rerun: bool  # in backward, it repeats forward work


class CompilerRecord(Struct, frozen=True):
    """What `capture` recorded about torch.compile and CUDA graphs."""

    categories: dict[str, str] = field(default_factory=dict)  # by path, for the modules in compiled code
    runs: dict[int, list[CompiledCall]] = field(default_factory=dict)  # by the number of a `compiled/N` range
    captures: dict[int, str] = field(default_factory=dict)  # packed traces, by the number of a `graph/N` range
    # The compiler's own words, for the whole job up to the trace.
    break_reasons: list[str] = field(default_factory=list)
    recompile_reasons: list[str] = field(default_factory=list)
    graph_skip_reasons: list[str] = field(default_factory=list)
    wants_graphs: bool = False


class Loader(Struct, frozen=True):
    """A DataLoader's arguments."""

    num_workers: int | None = None
    pin_memory: bool | None = None
    persistent_workers: bool | None = None
    prefetch_factor: int | None = None
    batch_size: int | None = None


class JobSettings(Struct, frozen=True):
    """What `capture` saw in the traced steps. None is unknown."""

    anomaly_mode: bool | None = None
    launch_blocking: bool | None = None
    deterministic: bool | None = None
    fill_uninitialized_memory: bool | None = None
    cudnn_benchmark: bool | None = None
    matmul_tf32: bool | None = None
    cudnn_tf32: bool | None = None
    cpu_cores: int | None = None  # that the process may use
    frameworks: list[str] = field(default_factory=list)  # those that run the loop, outermost first
    loaders: list[Loader] = field(default_factory=list)  # those that gave batches, the busiest first


class RowLengths(Struct, frozen=True):
    """One batch, as its mask shows it."""

    width: int
    lengths: list[int]  # without padding

    @property
    def tokens(self) -> int:
        """With padding."""
        return self.width * len(self.lengths)


class MemoryRecord(Struct, frozen=True):
    """What `capture` saw of the job's GPU and its allocator. Sizes are bytes, and None is unknown."""

    gpu: int | None = None
    total: int | None = None
    allowed: int | None = None  # the cap that the job set itself
    outside: int | None = None  # in use on the GPU, but not through torch's allocator
    graph_pools: int | None = None
    expandable_segments: bool | None = None
    on_host: dict[str, int] = field(default_factory=dict)  # offloaded state, by kind
    trainable: int | None = None  # this rank's parameters that get gradients
    optimizers: list[str] = field(default_factory=list)
    fused_optimizer: bool | None = None
    classes: int | None = None  # the outputs of the model's last linear layer


class FailedRequest(Struct, frozen=True):
    """The request for GPU memory that ended the job, as `capture` saw it. Sizes are bytes."""

    step: int | None = None
    requested: int | None = None
    allocated: int | None = None
    reserved: int | None = None
    free: int | None = None  # on the device
    largest_free: int | None = None  # among the allocator's unused blocks
    phase: str | None = None
    op: str | None = None
    module: str | None = None
    line: str | None = None
    inputs: str | None = None  # the model's, as in `int64[8,2048]`
    tokens: int | None = None  # the elements of the first of them that holds integers
    batch_size: int | None = None
    allocated_after_steps: list[int] = field(default_factory=list)  # the last few, oldest first
    earlier_peak: int | None = None
    is_of_host: bool = False  # only an event can show that it was no GPU's memory

    @property
    def rises(self) -> list[int]:
        """Of `allocated_after_steps`, from each to the next."""
        return [later - earlier for earlier, later in pairwise(self.allocated_after_steps)]


class Header(Struct, frozen=True):
    devices: list[Device] = field(default_factory=list)
    rank: int | None = None
    world_size: int | None = None
    process_groups: list[ProcessGroup] = field(default_factory=list)  # those that this rank is in
    base_time_ns: int = 0  # since the epoch; times in the trace count from it
    is_cut: bool = False  # the file, or one that it was merged from, ends inside its list of events
    # In a file that `merge` cut out: from when the host began a step until the one before, which is left out, was done.
    earlier_work: list[tuple[int, int]] = field(default_factory=list)
    # The rest comes from capture's metadata.
    from_capture: bool = False
    newer_format: bool = False
    torch_version: str | None = None
    job_device: str | None = None  # "cpu", or the name of the GPU that the job used
    stopped_by: str | None = None  # the exception or signal that ended the job inside the traced steps
    failed_allocations: int | None = None  # only where the header does not say whether the job was stopped
    label: str | None = None
    recorded_at: str | None = None  # ISO 8601
    commit: str | None = None
    is_dirty: bool | None = None  # tracked files differed from that commit
    size: float | None = None
    parameters: int | None = None
    trainable_parameters: int | None = None
    tokens_per_step: float | None = None
    samples_per_step: float | None = None
    masks: list[RowLengths] = field(default_factory=list)
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    unprofiled_step_us: float | None = None
    unprofiled_steps_us: list[float] = field(default_factory=list)
    unprofiled_after_profiler: bool = False
    compiler: CompilerRecord = field(default_factory=CompilerRecord)
    settings: JobSettings = field(default_factory=JobSettings)
    memory: MemoryRecord = field(default_factory=MemoryRecord)
    failed_request: FailedRequest | None = None  # in the traced steps, or before or after them
    notes: dict[str, str] = field(default_factory=dict)

    @property
    def ran_out_of_memory(self) -> bool:
        return self.stopped_by == OUT_OF_MEMORY or self.failed_request is not None

    @property
    def may_use_gpu(self) -> bool:
        """The profiler lists the machine's GPUs whether or not the job uses them."""
        return self.job_device != "cpu" if self.job_device else bool(self.devices)

    @property
    def torch_release(self) -> tuple[int, int] | None:
        """(2, 6) for "2.6.0+cu124"."""
        found = re.match(r"([0-9]{1,4})\.([0-9]{1,4})", self.torch_version or "")
        return (int(found[1]), int(found[2])) if found else None
