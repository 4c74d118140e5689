"""The GPU that `--device` names."""

import difflib

from analyze.analysis.forecast.device import scaled_to
from analyze.analysis.forecast.kernels import Edit
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.scope import Scope
from analyze.costs.hardware import Hardware, catalogue, identify
from analyze.model.errors import AnalyzeError, UnreadableError
from analyze.model.header import Device

_USUAL_FORM = "SXM"  # what a bare "H100" means to most
_MAKERS = {"NVIDIA", "GEFORCE", "TESLA", "AMD", "INSTINCT", "INTEL"}


def named_device(name: str) -> Hardware:
    """By its name in the hardware table, by words that only one entry has, or as a trace names it."""
    words = _words(name)
    exact = [entry for entry in catalogue() if _words(entry.name) in (words, words | {_USUAL_FORM})]
    fitting = exact or [entry for entry in catalogue() if words and words <= _words(entry.name)]
    if len(fitting) == 1:
        return fitting[0]
    if not fitting and (as_reported := _as_reported(name)):
        return as_reported
    names = [entry.name for entry in catalogue()]
    close = [entry.name for entry in fitting] or difflib.get_close_matches(name.upper(), names) or names
    problem = "fits several GPUs" if fitting else "is not in the hardware table"
    raise AnalyzeError(f"--device {name} {problem}. Use one of: {', '.join(close)}.")


def _as_reported(name: str) -> Hardware | None:
    """A name alone may leave several entries, of which its memory size identifies one."""
    sizes = [
        int(word.removesuffix("GB")) for word in _words(name) if word.removesuffix("GB").isdecimal() and "GB" in word
    ]
    return identify(Device(name=name, memory_bytes=sizes[0] << 30 if sizes else None))


def _words(name: str) -> set[str]:
    return set("".join(letter if letter.isalnum() else " " for letter in name.upper()).split()) - _MAKERS


def why_not_timed_on(scope: Scope, target: Hardware) -> str | None:
    """Between an H100 and an MI300X, the peaks gave one Qwen model a GPU time 32% too short, or back 54% too long."""
    traced = utilization(scope).hardware
    if traced is None or traced.maker == target.maker:
        return None
    return (
        f"There is no step to predict on the {target.name}: {target.maker} has other kernels than {traced.maker}, and "
        "their speed does not follow from the peaks. Record the job there, and compare with `analyze diff`."
    )


def on_device(scope: Scope, target: Hardware) -> Edit:
    usage = utilization(scope)
    if usage.hardware is None:
        raise UnreadableError(
            f"--device scales from the peaks of the GPU that ran, and those of {usage.device or 'this trace'} "
            "are unknown. Scale its work yourself, as in --gpu class:gemm=0.5."
        )
    return scaled_to(usage.hardware, target)
