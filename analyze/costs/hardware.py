"""Identify a GPU and give its peaks. An unknown or ambiguous one has none: we never guess."""

import re
from functools import cache
from pathlib import Path

import tomli
from msgspec import Struct, convert
from msgspec.structs import replace

from analyze.model.header import Device

_VARIANTS = {"LAPTOP", "MOBILE", "TI", "D", "PCIE", "NVL", "SUPER"}  # the same number on another chip or clock
_SAME_PEAKS_ON_PCIE = {"A100", "A800"}
_GENERIC_NAME = re.compile(r"^$|Graphics|Device|^NVIDIA [AH]100(\W|$)|V100-SXM", re.IGNORECASE)
# Reported GiB over advertised GB: some cards count in powers of ten, and error correction takes some.
_LEAST_MEMORY_SHARE, _MOST_MEMORY_SHARE = 0.88, 1.02
_SAME_PEAK = 1.01  # candidates whose peaks differ by less than this factor count as the same


class Hardware(Struct, frozen=True, kw_only=True):
    """An entry of hardware.toml."""

    name: str
    words: frozenset[str]
    capability: str | None = None
    processors: int
    memory_gb: tuple[float, ...]
    tflops: dict[str, float]  # by precision
    gbps: float
    one_source: tuple[str, ...] = ()
    derived: tuple[str, ...] = ()
    name_only: bool = False
    caveat: str = ""

    def describe(self, precision: str) -> str:
        unit = "TOP/s" if precision == "int8" else "TFLOP/s"
        text = f"{self.tflops[precision]:g} {unit} {precision}"
        if precision in self.one_source:
            return f"{text} († one source)"
        return f"{text} (‡ derived)" if precision in self.derived else text

    @property
    def maker(self) -> str:
        return "AMD" if self.name.startswith("MI") else "NVIDIA" if self.capability else "Intel"


@cache
def catalogue() -> list[Hardware]:
    document = tomli.loads(Path(__file__).with_name("hardware.toml").read_text(encoding="utf-8"))
    return convert(document["gpu"], list[Hardware])


def device_in_use(devices: list[Device], used: list[int]) -> Device | None:
    """ROCm numbers kernels' devices differently from its list, so all listed devices stand in if none matches."""
    candidates = [device for device in devices if device.id in used] or devices
    alike = len({(device.name, device.processors) for device in candidates}) == 1
    return candidates[0] if alike else None


def identify(device: Device | None) -> Hardware | None:
    if device is None:
        return None
    words = set(re.split(r"[^A-Z0-9]+", device.name.upper()))
    named = [entry for entry in catalogue() if _is_named(entry, words)]
    if "MIG" in words and not (named and device.processors):
        return None  # a slice's peak takes both its card and its share of it
    if not named:
        return _by_fingerprint(device) if _GENERIC_NAME.search(device.name) else None
    entry = _version([entry for entry in named if entry.words == named[0].words], device)
    if entry and device.processors and device.processors < entry.processors:
        return _partition(entry, device.processors)
    return entry


def _is_named(entry: Hardware, words: set[str]) -> bool:
    other_variants = (words - entry.words) & _VARIANTS
    if entry.words & _SAME_PEAKS_ON_PCIE:
        other_variants.discard("PCIE")
    return entry.words <= words and not other_variants


def _version(namesakes: list[Hardware], device: Device) -> Hardware | None:
    """Which of the cards sold under one name this is. It need not be certain if their compute peaks agree."""
    fitting = [entry for entry in namesakes if entry.processors == device.processors] or namesakes
    fitting = [entry for entry in fitting if _memory_fits(entry, device)] or fitting
    return fitting[0] if all(entry.tflops == fitting[0].tflops for entry in fitting) else None


def _memory_fits(entry: Hardware, device: Device) -> bool:
    gib = (device.memory_bytes or 0) / 2**30
    return any(_LEAST_MEMORY_SHARE * size <= gib <= _MOST_MEMORY_SHARE * size for size in entry.memory_gb)


def _partition(whole: Hardware, processors: int) -> Hardware:
    share = processors / whole.processors
    return replace(
        whole,
        tflops={precision: round(peak * share, 1) for precision, peak in whole.tflops.items()},
        gbps=round(whole.gbps * share, 1),
        caveat=f"estimate: scaled to {processors} of {whole.processors} processors, as for a partition",
    )


def _by_fingerprint(device: Device) -> Hardware | None:
    if not device.capability:
        return None
    # Only an Instinct has these counts with capability 9.x, so the vendor need not be stated.
    fitting = [
        entry
        for entry in catalogue()
        if (entry.capability, entry.processors) == (device.capability, device.processors)
        and (entry.name.startswith("MI") or not device.is_amd)
        and _memory_fits(entry, device)
        and not entry.name_only
    ]
    peaks = [entry.tflops["fp16"] for entry in fitting]
    if not fitting or max(peaks) > _SAME_PEAK * min(peaks):
        return None
    return replace(fitting[0], caveat="inferred from its processor count and memory")
