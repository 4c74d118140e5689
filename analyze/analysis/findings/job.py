"""What advice has to fit: the GPU, the framework, the job's settings, and what its trace recorded."""

from typing import NamedTuple

import polars as pl

from analyze.analysis.common import total
from analyze.analysis.findings.wording import Values
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.occasions.signs import signs_of
from analyze.analysis.occasions.warmup import plans_of
from analyze.analysis.replay.work import StepWork, once_for_claims
from analyze.analysis.scope import Scope, once_for_steps
from analyze.costs.hardware import device_in_use
from analyze.model.vocabulary import MATRIX_CLASSES

_FRAMEWORKS = ("trainer", "lightning", "deepspeed")  # that names can show, outermost first
_VOLTA, _AMPERE = 7, 8  # NVIDIA's first with tensor cores, and its first with bf16 and TF32
_VARYING = 0.02  # of a step's launches; fewer with shapes of their own could stay outside a graph


class JobTraits(NamedTuple):
    frameworks: list[str]  # a serving engine, or those that run the loop, outermost first
    device: str  # as torch calls it
    is_amd: bool
    scales_gradients: bool
    # None is unknown.
    has_fp16: bool | None
    has_bf16: bool | None
    has_tf32: bool | None


@once_for_steps
def job_of(scope: Scope) -> JobTraits:
    linked, marks, hardware = scope.linked, signs_of(scope).marks(), utilization(scope).hardware
    device = device_in_use(linked.header.devices, [gpu.device for gpu in scope.devices])
    is_amd = bool(device and device.is_amd) or bool(hardware and hardware.maker == "AMD")
    abilities: tuple[bool | None, ...] = (None, None, None)
    if hardware:
        abilities = tuple(precision in hardware.tflops for precision in ("fp16", "bf16", "tf32"))
    elif device and (generation := device.generation) is not None and not is_amd and "xpu" not in marks:
        abilities = generation >= _VOLTA, generation >= _AMPERE, generation >= _AMPERE
    elif "before_ampere" in marks:
        abilities = None, False, False
    frameworks = linked.header.settings.frameworks or [name for name in _FRAMEWORKS if name in marks]
    frameworks = [linked.engine] if linked.engine else frameworks
    return JobTraits(frameworks, "xpu" if "xpu" in marks else "cuda", is_amd, "grad_scaler" in marks, *abilities)


def job_values(scope: Scope) -> Values:
    """What every template can name."""
    linked, job = scope.linked, job_of(scope)
    return {
        "trains": scope.workload.trains,
        "has_engine": bool(linked.engine),
        "device": job.device,
        "is_cuda": job.device == "cuda",
        "has_gpu": scope.has_gpu,
        "is_amd": job.is_amd,
        "has_bf16": job.has_bf16 is True,
        "half": "fp16" if job.has_bf16 is False else "bf16",
        "is_deterministic": linked.header.settings.deterministic is True,
        "has_ops": linked.ops.height > 0,
        "has_shapes": linked.has_shapes,
        "has_lines": linked.has_exact_lines,
        "has_stacks": linked.has_stacks,
    }


@once_for_claims
def is_mostly_compiled(work: StepWork) -> bool:
    """By matrix time, or by all time in a model that has no matrix work."""
    launches = work.all_launches.select("class", "is_compiled", "dur")
    matrix = launches.filter(pl.col("class").is_in(MATRIX_CLASSES))
    deciding = matrix if matrix.height else launches
    return total(deciding.filter("is_compiled")) > total(deciding) / 2


def shapes_vary(scope: Scope, launches: pl.DataFrame) -> bool:
    """Whether libraries keep planning, or two steps each launch work on shapes that some other step lacks."""
    if plans_of(scope)[1].length:
        return True
    if scope.steps < 2 or not scope.linked.has_shapes:
        return False
    calls = launches.group_by("step", "inputs_id").len().drop_nulls().with_columns(scope.shapes())
    is_own = pl.col("step").n_unique().over("shapes") < pl.col("step").n_unique()
    shares = calls.with_columns(own=pl.col("len") * is_own).group_by("step").agg(pl.sum("own") / pl.sum("len"))
    return int((shares["own"] > _VARYING).sum()) > 1
