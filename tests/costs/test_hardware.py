"""Which GPU a trace names, and its peaks. Expected values are published figures or arithmetic on them."""

import json

import pytest

from analyze.costs.hardware import catalogue, identify
from analyze.model.header import Device
from analyze.read.kineto.header import header_keys, header_of

H100_SLICE = "NVIDIA H100 80GB HBM3 MIG 1g.10gb"


def gpu(name, capability=None, processors=None, gib=None):
    return identify(Device(0, name, capability, processors, gib and int(gib * 2**30)))


def device_in_header(**properties):
    head = json.dumps({"deviceProperties": [properties]}).removesuffix("}") + ","
    keys, is_sound = header_keys(head.encode(), b"}")
    header = header_of(keys)
    assert is_sound
    return header.devices[0]


@pytest.mark.parametrize(
    ("name", "capability", "processors", "gib", "fp16", "gbps"),
    [
        ("Tesla V100S-PCIE-32GB", "7.0", 80, 32, 130, 1134),
        ("Tesla V100-PCIE-32GB", "7.0", 80, 32, 112, 900),
        ("NVIDIA A10G", "8.6", 80, 22, 70, 600),
        ("NVIDIA A30", "8.0", 56, 24, 165, 933),
        ("NVIDIA A40", "8.6", 84, 44.4, 149.7, 696),
        ("NVIDIA A100-PCIE-40GB", "8.0", 108, 40, 312, 1555),
        ("NVIDIA A800-SXM4-80GB", "8.0", 108, 79, 312, 2039),
        ("NVIDIA A800 80GB PCIe", "8.0", 108, 79, 312, 1935),
        ("NVIDIA A800-SXM4-40GB", "8.0", 108, 40, 312, 1555),
        ("NVIDIA A800 40GB PCIe", "8.0", 108, 40, 312, 1555),
        ("NVIDIA A800 40GB Active", "8.0", 108, 40, 312, 1555),
        ("NVIDIA RTX A4000", "8.6", 48, 16, 76.7, 448),
        ("NVIDIA RTX A5000", "8.6", 64, 24, 111.1, 768),
        ("NVIDIA L20", "8.9", 92, 45, 119.5, 864),
        ("NVIDIA L40S", "8.9", 142, 45, 362, 864),
        ("NVIDIA GeForce RTX 2080 Ti", "7.5", 68, 11, 56.9, 616),
        ("NVIDIA H20", "9.0", 78, 95, 148, 4000),
        ("NVIDIA H20-3e", "9.0", 78, 140, 148, 4800),
        ("NVIDIA H200 NVL", "9.0", 132, 140, 835.5, 4800),
        ("NVIDIA H800", "9.0", 132, 79, 989.4, 3350),
        ("NVIDIA H800 PCIe", "9.0", 114, 80, 756, 2000),
        ("NVIDIA GB200", "10.0", 152, 184, 2500, 8000),
        ("NVIDIA GB300", "10.3", 152, 277.5, 2500, 8000),
        ("NVIDIA GB10", "12.1", 48, 119.6, 125, 273),
        ("AMD Instinct MI100", "9.0", 120, 32, 184.6, 1229),
    ],
)
def test_a_card_is_known_by_its_name(name, capability, processors, gib, fp16, gbps):
    hardware = gpu(name, capability, processors, gib)
    assert (hardware.tflops["fp16"], hardware.gbps, hardware.caveat) == (fp16, gbps, "")


@pytest.mark.parametrize(
    ("model", "processors", "boost_mhz", "gib", "gbps"),
    [
        ("3060", 28, 1777, 12, 360),
        ("3060", 28, 1777, 8, 240),
        ("3060 Ti", 38, 1665, 8, 448),
        ("3070", 46, 1725, 8, 448),
        ("3070 Ti", 48, 1770, 8, 608),
        ("3080", 68, 1710, 10, 760),
        ("3080", 70, 1710, 12, 912),
        ("3080 Ti", 80, 1665, 12, 912),
        ("3090", 82, 1695, 24, 936),
        ("3090 Ti", 84, 1860, 24, 1008),
        ("4060", 24, 2460, 8, 272),
        ("4060 Ti", 34, 2535, 16, 288),
        ("4070", 46, 2475, 12, 504),
        ("4070 SUPER", 56, 2475, 12, 504),
        ("4070 Ti", 60, 2610, 12, 504),
        ("4070 Ti SUPER", 66, 2610, 16, 672),
        ("4080", 76, 2505, 16, 717),
        ("4080 SUPER", 80, 2550, 16, 736),
        ("4090", 128, 2520, 24, 1008),
        ("4090 D", 114, 2520, 24, 1008),
        ("5060", 30, 2500, 8, 448),
        ("5060 Ti", 36, 2570, 16, 448),
        ("5070", 48, 2512, 12, 672),
        ("5070 Ti", 70, 2452, 16, 896),
        ("5080", 84, 2617, 16, 960),
        ("5090", 170, 2407, 32, 1792),
    ],
)
def test_geforce_peaks_follow_from_processors_and_clock(model, processors, boost_mhz, gib, gbps):
    per_cycle = {"fp32": 256, "tf32": 256, "fp16": 512, "bf16": 512, "int8": 2048}
    if model.startswith(("40", "50")):
        per_cycle["fp8"] = 1024
    if model.startswith("50"):
        per_cycle["fp4"] = 4096
    expected = {precision: count * processors * boost_mhz / 1e6 for precision, count in per_cycle.items()}
    hardware = gpu(f"NVIDIA GeForce RTX {model}", processors=processors, gib=gib)
    peaks = dict(hardware.tflops)
    assert peaks.pop("fp64") == pytest.approx(4 * processors * boost_mhz / 1e6, abs=0.006)
    assert peaks == pytest.approx(expected, rel=0.005)  # published figures are rounded
    assert (hardware.processors, hardware.gbps) == (processors, gbps)


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA GeForce RTX 3060 Laptop GPU",
        "NVIDIA GeForce RTX 3080 Ti Laptop GPU",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA GeForce RTX 2080",
        "NVIDIA GeForce RTX 2080 SUPER",
        "NVIDIA GeForce RTX 5070 Ti SUPER",
        "NVIDIA GeForce RTX 5090 D",
        "NVIDIA RTX A5000 Laptop GPU",
        "NVIDIA RTX 5000 Ada Generation",
        "NVIDIA RTX 4000 Ada Generation",
        "NVIDIA RTX A400",
        "NVIDIA RTX A3000",
        "NVIDIA A300",
        "NVIDIA L2",
        "NVIDIA H800 NVL",
        "AMD Instinct MI308X",
    ],
)
def test_a_similar_name_is_another_card(name):
    assert gpu(name, "8.9", 76, 16) is None


def test_cards_of_one_name_are_distinguished_or_have_no_peak():
    assert gpu("NVIDIA GeForce RTX 3080", processors=68, gib=20).tflops["bf16"] == 59.5  # refitted memory
    assert gpu("NVIDIA GeForce RTX 3080", gib=11.7).tflops["bf16"] == 61.3
    assert gpu("NVIDIA GeForce RTX 3080") is None
    assert gpu("Intel(R) Data Center GPU Max 1550", processors=512, gib=64).tflops["bf16"] == 340.8
    assert gpu("Intel(R) Data Center GPU Max 1550", gib=64) is None
    assert gpu("NVIDIA GB300", processors=152, gib=250.7).gbps == 7100
    assert gpu("NVIDIA GB300").tflops["bf16"] == 2500


@pytest.mark.parametrize(
    ("name", "capability", "processors", "gib", "expected"),
    [
        ("", "9.4", 304, 192, ("MI300X", 1307.4)),
        ("AMD Radeon Graphics", "9.0", 104, 64, ("MI210", 181)),
        ("AMD Radeon Graphics", "9.0", 120, 32, ("MI100", 184.6)),
        ("NVIDIA Graphics Device", "10.3", 152, 277.5, ("GB300", 2500)),
        ("", "8.0", 108, 40, ("A100 40GB", 312)),
        ("", "9.0", 114, 79, ("H100 PCIe", 756)),
        ("", "9.0", 132, 79, ("H100 SXM", 989.4)),
        ("", "8.6", 84, 47.5, ("RTX A6000", 154.8)),
        ("", "8.6", 80, 22, ("A10G", 70)),
        ("", "9.0", 132, 140, None),  # H200 or H200 NVL
        ("", "8.9", 142, 45, None),  # L40, L40S or RTX 6000 Ada
        ("", "7.0", 80, 32, None),  # any V100
        ("", "8.9", 76, 16, None),  # RTX 4080 or 4090 Laptop
        ("", "8.6", 48, 16, None),  # RTX A4000 or 3080 Laptop
        ("", "8.0", 56, 19.6, None),  # four sevenths of an A100 have an A30's processors
        ("", "9.4", 304, None, None),
    ],
)
def test_a_card_without_a_name_is_inferred_only_if_it_is_plain(name, capability, processors, gib, expected):
    hardware = gpu(name, capability, processors, gib)
    assert (hardware and (hardware.name, hardware.tflops["fp16"])) == expected


@pytest.mark.parametrize(
    ("name", "int8", "fp4"),
    [
        ("Tesla V100-SXM2-32GB", None, None),
        ("Tesla T4", 130, None),
        ("NVIDIA A100-SXM4-80GB", 624, None),
        ("NVIDIA L40S", 733, None),
        ("NVIDIA H100 80GB HBM3", 1978.9, None),
        ("NVIDIA B200", 4500, 9000),
        ("NVIDIA GB200", 5000, 10_000),
        ("NVIDIA B300 SXM6 AC", 307 / 2, 108_000 / 8),
        ("NVIDIA GB300", 165, 15_000),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 1007.6, 2015.2),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 877.9, 1755.7),
        ("AMD Instinct MI250X", 383 / 2, None),
        ("AMD Instinct MI300X", 2614.9, None),
        ("AMD Instinct MI355X", 5033, 10_100),
    ],
)
def test_int8_and_fp4_peaks(name, int8, fp4):
    peaks = gpu(name).tflops
    assert (peaks.get("int8"), peaks.get("fp4")) == (int8, fp4)


def test_an_mi100_runs_bf16_at_half_its_fp16_rate():
    assert gpu("AMD Instinct MI100").tflops["bf16"] == 92.3


def test_weak_figures_are_marked():
    assert gpu("NVIDIA GB300").describe("bf16") == "2500 TFLOP/s bf16"
    assert gpu("NVIDIA GB300").describe("int8") == "165 TOP/s int8 († one source)"
    assert gpu("NVIDIA GB10").describe("bf16") == "125 TFLOP/s bf16 (‡ derived)"


@pytest.mark.parametrize("entry", catalogue(), ids=lambda entry: entry.name)
def test_an_entry_is_well_formed_and_no_earlier_one_hides_it(entry):
    assert {"fp16"} <= set(entry.tflops) <= {"fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "int8", "fp4"}
    assert {*entry.one_source, *entry.derived} <= {*entry.tflops, "gbps"}
    assert not set(entry.one_source) & set(entry.derived)
    assert gpu(" ".join(entry.words), entry.capability, entry.processors, entry.memory_gb[0]) == entry


@pytest.mark.parametrize(
    ("properties", "processors"),
    [
        ({"numSms": 132, "maxThreadsPerMultiprocessor": 2048}, 132),
        ({"numSms": 132, "maxThreadsPerMultiprocessor": 16}, 132),
        ({"maxComputeUnits": 448}, 448),
        ({"maxThreadsPerMultiprocessor": 16}, 16),
        ({"maxThreadsPerMultiprocessor": 304}, 304),
        ({"numSms": None, "maxThreadsPerMultiprocessor": 16}, 16),
        ({"maxThreadsPerMultiprocessor": 768}, None),
        ({"maxThreadsPerMultiprocessor": 1024}, None),
        ({"maxThreadsPerMultiprocessor": 0}, None),
        ({"maxThreadsPerMultiprocessor": "many"}, None),
        ({}, None),
    ],
)
def test_a_thread_count_too_small_to_be_one_is_the_processor_count(properties, processors):
    assert device_in_header(**properties).processors == processors


def test_a_slice_from_the_python_exporter_gets_its_share():
    hardware = identify(device_in_header(name=H100_SLICE, maxThreadsPerMultiprocessor=16))
    assert hardware.tflops["bf16"] == 119.9  # 989.4 × 16 ÷ 132
    assert "16 of 132 processors" in hardware.caveat


def test_a_slice_is_scaled_by_its_processors():
    assert gpu("NVIDIA A100-SXM4-40GB MIG 3g.20gb", "8.0", 54, 20).tflops["fp16"] == 156
    assert gpu("NVIDIA A30 MIG 2g.12gb", "8.0", 28, 12).tflops["int8"] == 165
    assert gpu("NVIDIA H100 80GB HBM3 MIG 7g.80gb", "9.0", 132, 79).tflops["bf16"] == 989.4


@pytest.mark.parametrize("properties", [{}, {"numSms": 0}, {"maxThreadsPerMultiprocessor": 2048}])
def test_a_slice_of_unknown_size_has_no_peak(properties):
    assert identify(device_in_header(name=H100_SLICE, **properties)) is None
    assert identify(device_in_header(name="NVIDIA H100 80GB HBM3", **properties)).tflops["bf16"] == 989.4


def test_a_slice_of_an_unknown_card_is_not_taken_for_a_smaller_card():
    assert gpu("NVIDIA Graphics Device MIG 4g.24gb", "8.0", 56, 23.5) is None
