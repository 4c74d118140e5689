"""Say what a file is when no importer recognises it."""

import re

from analyze.model.errors import UnreadableError

HOW_TO_RECORD = "Record with `capture`, or with torch.profiler and export_chrome_trace()."

NSIGHT = f"an Nsight report or export. Open it in Nsight. {HOW_TO_RECORD}"
_BY_SIGNATURE = (
    (rb"PK\x03\x04", "a zip archive or a torch checkpoint. If it holds a trace, unpack it first."),
    (rb"(?s).{257}ustar", "a tar archive. Unpack it first."),
    (rb"\x80[\x02-\x05]", "a pickle, such as a CUDA memory snapshot. Open snapshots at pytorch.org/memory_viz."),
    (rb"SQLite format 3|NVIDIA Tegra Profiler|NVR\x00", NSIGHT),
    (rb"(?s).{0,64}brain\.Event", "a TensorBoard event file. Pass the *.pt.trace.json file from the same run."),
)
_BY_TEXT = (
    (rb"version https://git-lfs", "a Git LFS pointer, not the trace itself. Run `git lfs pull`."),
    (rb"(?i)<(!doctype|html|\?xml)", "a web page, perhaps from a failed download. Download the raw file."),
    (rb"(?s)(?![{\[]\s*[\"{]).{0,64}[\x00-\x08]", f"binary, perhaps a Perfetto or XPlane protobuf. {HOW_TO_RECORD}"),
    (rb"\[\s*[^\s{\]]", f"a list of something other than events. {HOW_TO_RECORD}"),
)


def by_start(signature: bytes, text: bytes) -> UnreadableError:
    """`signature` is the start as it is stored, and `text` the same as UTF-8 and without leading spaces."""
    if not text:
        return UnreadableError("it is empty. Wait for the profiler to finish writing, or record the trace again.")
    matches = [what for pattern, what in _BY_SIGNATURE if re.match(pattern, signature)]
    matches += [what for pattern, what in _BY_TEXT if re.match(pattern, text)]
    return UnreadableError("it seems to be " + (matches[0] if matches else f"text that is not JSON. {HOW_TO_RECORD}"))
