"""The fields of a trace event that we use, and what its category means."""

from enum import IntEnum
from typing import Any

import msgspec

from analyze.read.kineto.values import as_whole

ABSENT = msgspec.Raw(b"")
NULL = -(1 << 63)  # a missing value among packed integers; tables have a real null in its place
LEGACY_HOST, LEGACY_GPU = "CPU functions", "CUDA functions"  # pids of the autograd profiler, which has no categories
COLLECTION = "Python GC"  # torch files it among the Python functions, and capture as overhead


class EventKind(IntEnum):
    """Those up to `MEMSET` are work."""

    OP = 0
    RANGE = 1
    FRAME = 2
    CALL = 3
    OVERHEAD = 4
    LINE = 5
    KERNEL = 6
    COPY = 7
    MEMSET = 8
    SYNC = 9
    MEMORY = 10
    NOT_WORK = 11
    UNKNOWN = 12


DRAWN_ON_GPU = ("gpu_user_annotation", "collective_comm", "graph_event_node", "graph_host_node")
_CATEGORIES = {
    EventKind.OP: ("cpu_op", "Operator", "operator"),
    EventKind.RANGE: ("user_annotation",),
    EventKind.FRAME: ("python_function",),
    EventKind.CALL: ("cuda_runtime", "cuda_driver", "Runtime", "runtime", "xpu_runtime", "xpu_driver", "hip_runtime"),
    EventKind.OVERHEAD: ("overhead",),
    EventKind.LINE: ("user_line",),
    EventKind.KERNEL: ("kernel", "Kernel"),
    EventKind.COPY: ("gpu_memcpy", "Memcpy", "memcpy"),
    EventKind.MEMSET: ("gpu_memset", "Memset", "memset"),
    EventKind.MEMORY: ("cpu_instant_event",),
    EventKind.SYNC: ("cuda_sync", "xpu_sync", "cuda_event"),
    EventKind.NOT_WORK: (*DRAWN_ON_GPU, "Trace"),
}
GPU_WORK = (EventKind.KERNEL, EventKind.COPY, EventKind.MEMSET)
KIND_OF: dict[str | None, int] = {name: int(kind) for kind, names in _CATEGORIES.items() for name in names}


class Args(msgspec.Struct, frozen=True, gc=False):
    correlation: int | None = NULL
    device: int | None = None
    stream: int | None = None
    sequence: int | None = msgspec.field(default=NULL, name="Sequence number")
    forward_thread: int | None = msgspec.field(default=NULL, name="Fwd thread id")
    dims: msgspec.Raw = msgspec.field(default=ABSENT, name="Input Dims")
    old_dims: msgspec.Raw = msgspec.field(default=ABSENT, name="Input dims")
    types: msgspec.Raw = msgspec.field(default=ABSENT, name="Input type")
    values: msgspec.Raw = msgspec.field(default=ABSENT, name="Concrete Inputs")
    copied: int | None = msgspec.field(default=NULL, name="bytes")
    change: int | None = msgspec.field(default=NULL, name="Bytes")
    allocated: int | None = msgspec.field(default=NULL, name="Total Allocated")
    reserved: int | None = msgspec.field(default=NULL, name="Total Reserved")
    address: int | None = msgspec.field(default=NULL, name="Addr")
    device_type: int | None = msgspec.field(default=None, name="Device Type")
    device_id: int | None = msgspec.field(default=None, name="Device Id")
    collective: str | None = msgspec.field(default=None, name="Collective name")
    elements_in: int | None = msgspec.field(default=None, name="In msg nelems")
    elements_out: int | None = msgspec.field(default=None, name="Out msg nelems")
    group_size: int | None = msgspec.field(default=None, name="Group size")
    group: str | int | None = msgspec.field(default=None, name="Process Group Name")
    dtype: str | None = None
    line_thread: int | None = None  # the thread that ran a line, which is drawn on a row of its own
    # The rest differ between releases, so they take any type: an odd one is unknown, and no damage.
    group_description: msgspec.Raw = msgspec.field(default=ABSENT, name="Process Group Description")
    group_ranks: msgspec.Raw = msgspec.field(default=ABSENT, name="Process Group Ranks")
    source_rank: msgspec.Raw = msgspec.field(default=ABSENT, name="Src Rank")
    target_rank: msgspec.Raw = msgspec.field(default=ABSENT, name="Dst Rank")
    group_sequence: msgspec.Raw = msgspec.field(default=ABSENT, name="Seq")
    comms_id: msgspec.Raw = msgspec.field(default=ABSENT, name="Comms Id")
    kernel_hash: msgspec.Raw = ABSENT
    kernel_flop: msgspec.Raw = ABSENT
    kernel_num_gb: msgspec.Raw = ABSENT
    kernel_kwargs: msgspec.Raw = ABSENT
    grid: msgspec.Raw = ABSENT
    original_stream: Any = None  # where `stream` is only the lane that it is drawn on
    copy_kind: Any = msgspec.field(default=None, name="copy kind")
    source_kind: Any = msgspec.field(default=None, name="src kind")
    target_kind: Any = msgspec.field(default=None, name="dst kind")
    launched_kernel: Any = msgspec.field(default=None, name="kernel")
    graph_node_id: Any = msgspec.field(default=NULL, name="graph node id")
    recorded_event: Any = msgspec.field(default=NULL, name="event_id")
    awaited_event: Any = msgspec.field(default=NULL, name="wait_on_cuda_event_id")
    awaited_stream: Any = msgspec.field(default=NULL, name="wait_on_stream")
    awaited_correlation: Any = msgspec.field(default=NULL, name="wait_on_cuda_event_record_corr_id")


NO_ARGS = Args()


class Event(msgspec.Struct, gc=False):
    ph: str | None = None
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: msgspec.Raw = ABSENT
    dur: float | None = None
    args: Args | None = None


decode_list = msgspec.json.Decoder(list[Event], strict=False).decode
_decode_one = msgspec.json.Decoder(Event, strict=False).decode
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def gpu_event_name(event: Event) -> str | None:
    """torch's cuspy exporter calls every copy "Memcpy". Such a one gets the name that Kineto would have given it."""
    args = event.args or NO_ARGS
    if event.name != "Memcpy" or args.copy_kind is None:
        return event.name
    source, target = (str(kind or "unknown").title().replace("_", " ") for kind in (args.source_kind, args.target_kind))
    return f"Memcpy {args.copy_kind} ({source} -> {target})"


def replay_stream(event: Event, args: Args) -> int | None:
    """The stream that a graph's node ran on. The exporters let an annotation overwrite `stream`, and move its row."""
    stated = (as_whole(args.original_stream), as_whole(event.tid), args.stream)
    return next((stream for stream in stated if stream is not None), None)


def decode_event(text: bytes) -> tuple[Event, bool]:
    """One event of valid JSON, and whether a field of the wrong type had to be left unknown."""
    try:
        return _decode_one(text), False
    except msgspec.ValidationError:
        members = _decode_members(text)
    args = bytes(members.pop("args", b""))
    kept: dict[str, Any] = _fitting(members, Event)
    if args.startswith(b"{"):
        kept["args"] = _fitting(_decode_members(args), Args)
    return _decode_one(msgspec.json.encode(kept)), True


def _fitting(members: dict[str, msgspec.Raw], struct: type) -> dict[str, msgspec.Raw]:
    def fits(key: str) -> bool:
        try:
            msgspec.json.decode(msgspec.json.encode({key: members[key]}), type=struct, strict=False)
        except msgspec.ValidationError:
            return False
        return True

    return {key: value for key, value in members.items() if fits(key)}
