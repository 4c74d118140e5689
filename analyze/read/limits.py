"""Bounds that keep a hostile or broken file from taking all the memory. Real traces are far below them."""

CHUNK_BYTES = 1 << 19  # larger ones are slower, since their events need fresh memory
EVENT_BYTES = 16 << 20
HEADER_BYTES = 64 << 20
DEPTH = 200
EXPANSION = 500
EXPANSION_GRACE_BYTES = 64 << 20

TOO_DEEP = f"its JSON nests more than {DEPTH} levels deep, which no profiler writes. Record the trace again."
TOO_LONG = f"one event is longer than {EVENT_BYTES >> 20} MiB, which no profiler writes. Record the trace again."
