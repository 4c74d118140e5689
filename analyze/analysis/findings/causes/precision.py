"""Matrix work in a precision that this GPU is slow at."""

from functools import cache

import polars as pl

from analyze.analysis.common import IS_GEMM, ratio, total
from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.finding import Found, cause
from analyze.analysis.findings.job import JobTraits, job_of
from analyze.analysis.findings.matrix_work import PRECISION, matrix_launches
from analyze.analysis.findings.patterns import is_made_in, math_attentions, unfused_attentions
from analyze.analysis.findings.places import commonest
from analyze.analysis.findings.proofs import in_kernels
from analyze.analysis.findings.wording import Values
from analyze.analysis.forecast import precision
from analyze.analysis.forecast.attention import fused_attention
from analyze.analysis.forecast.kernels import outermost_calls
from analyze.analysis.forecast.model import Forecast
from analyze.analysis.memory.changes import in_half_precision, without_scores
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.replay.changes import Change, on_gpu
from analyze.analysis.replay.work import Claim, StepWork
from analyze.known.actions import has_trait
from analyze.model.vocabulary import MATRIX_CLASSES

_WIDESPREAD = 0.1  # of matrix time; with more in plain fp32, the job does not merely lack 16 bits
_MIXED = 0.25  # of matrix launches; with more in 16 bits or fewer, the job has mixed precision already
_class = pl.col("class")
_OR_TF32 = (
    "[{outside_plan} That changes the precision.][{may_have_tf32}{outside_plan} To keep fp32's range and storage, "
    'torch.set_float32_matmul_precision("high") gives most of the gain through TF32.]'
)
_MIXED_PRECISION = {
    None: 'Run under torch.autocast("{device}", dtype=torch.{dtype})[{needs_scaler}, with a GradScaler]',
    "trainer": "Set {short}=True in TrainingArguments",
    "lightning": 'Pass precision="[{is_fp16}16|bf16]-mixed" to the Trainer',
    "deepspeed": 'Set "{short}": {{"enabled": true}} in the DeepSpeed config',
}


def _advice(work: StepWork, template: str, short: str, **values: bool) -> Advice:
    is_fp16 = short == "fp16"
    dtype, needs_scaler = "float16" if is_fp16 else "bfloat16", is_fp16 and work.scope.workload.trains
    return Advice(
        template, _MIXED_PRECISION, short=short, dtype=dtype, is_fp16=is_fp16, needs_scaler=needs_scaler, **values
    )


def _fastest(job: JobTraits) -> str | None:
    if job.has_bf16 is not False:
        return "bf16"
    return "fp16" if job.has_fp16 is not False else None


@cause(
    290,
    "This GPU has no tensor cores for bf16",
    "Matrix work in bf16 takes {gpu_ns} a step on the plain cores. torch.cuda.is_bf16_supported() counts that as "
    "support.",
)
def emulated_bf16(work: StepWork) -> Found | None:
    if _fastest(job_of(work.scope)) != "fp16":
        return None
    emulated = matrix_launches(work, *MATRIX_CLASSES).filter(pl.coalesce("op_precision", "precision") == "bf16")
    if emulated.is_empty():
        return None
    advice = _advice(
        work, "Use float16 in its place. {setting}. That has a narrower range, so values can overflow.", "fp16"
    )
    edits = (precision.cast(work.scope, "float16", emulated, "fp16"),)
    action = Action("float16", advice, Change(), recasts={"bf16": "fp16"}, edits=edits)
    return Found(work.load(emulated), [in_kernels(emulated)], action, claim=Claim(launches=emulated))


def _dense(work: StepWork) -> pl.DataFrame:
    return matrix_launches(work, *MATRIX_CLASSES).filter(~pl.col("is_sparse_kernel"))


def _is_mixed(matrix: pl.DataFrame) -> bool:
    known = matrix.select(PRECISION).drop_nulls().to_series()
    return bool((~known.is_in(["fp32", "tf32", "fp64"])).sum() > _MIXED * len(known))


def _may_turn_on_tf32(work: StepWork, matrix: pl.DataFrame) -> bool:
    job = job_of(work.scope)
    gemms = matrix.filter(IS_GEMM, ~has_trait("is_recurrent", matrix["op"]))  # those go by cuDNN's own switch
    may_have = job.has_tf32 is True or (job.has_tf32 is None and job.device == "cuda" and not job.is_amd)
    is_on = work.scope.linked.header.settings.matmul_tf32 or gemms.filter(PRECISION == "tf32").height
    return may_have and not is_on


@cause(
    300,
    "[{is_mixed}Some matrix work stays in fp32|{is_tf32}Matrix work runs in 32 bits|Matrix work runs in plain fp32]",
    "[{is_tf32}GEMMs and convolutions take {gpu_ns} a step, mostly in TF32, and all tensors take four bytes an element|"
    "{fp32_share} of GEMM and convolution time, {gpu_ns} a step, is in fp32 kernels that leave the fast tensor paths "
    "unused][{is_mixed}, {place}].[ The {faster} peak is {gain:.0f} times higher.]",
)
def no_tensor_cores(work: StepWork) -> Found | None:
    scope, dense = work.scope, _dense(work)
    matrix = dense.filter(_class != "attention")  # it has no fast fp32 form, but autocast covers it too
    is_mixed, plain = _is_mixed(matrix), matrix.filter(PRECISION == "fp32")
    is_tf32 = not is_mixed and total(plain) < _WIDESPREAD * total(matrix)
    plain = matrix.filter(PRECISION.is_in(["fp32", "tf32"])) if is_tf32 else plain
    if is_mixed and plain.height and (attentions := unfused_attentions(scope)).length:  # the math path is in fp32
        dense, plain = (launches.filter(~is_made_in(attentions, launches)) for launches in (dense, plain))
    if plain.is_empty() or not (faster := _fastest(job_of(scope))):
        return None
    hardware, slower = utilization(scope).hardware, "tf32" if is_tf32 else "fp32"
    is_outside = commonest(plain, "phase") in ("optimizer", "other")  # autocast does not reach it, as in Muon
    if is_mixed or is_outside:
        has_softmax = work.all_launches["purpose"].eq_missing("softmax").any()
        advice = _advice(
            work,
            "[{is_mixed}The rest of the model is in 16 bits already. ][{is_attention}Batched products in fp32 are "
            "mostly attention on its math path: if so, have a fused kernel chosen, by a simpler mask or none|Cast "
            "these operands to torch.{dtype}, unless they need the digits]." + _OR_TF32,
            faster,
            is_mixed=is_mixed,
            is_attention=commonest(plain, "purpose") == "batched_gemm" and not is_outside and has_softmax,
            may_have_tf32=_may_turn_on_tf32(work, matrix),
        )
        edits = (precision.cast(scope, "cast", dense.filter(PRECISION == "fp32"), faster),)
        action = Action("cast", advice, Change(), recasts={"fp32": faster} if hardware else {}, edits=edits)
    else:
        action = _autocast(work, faster, not is_tf32 and _may_turn_on_tf32(work, matrix))
    peaks = hardware.tflops if hardware else {}
    evidence: Values = {
        "fp32_share": total(plain) / (total(matrix) or 1),
        "faster": faster,
        "gain": ratio(peaks.get(faster), peaks.get(slower)),
        "is_mixed": is_mixed,
        "is_tf32": is_tf32,
    }
    leaves = on_gpu(dense.filter(PRECISION == "fp32"), 0)
    return Found({**work.load(plain), **evidence}, [in_kernels(plain)], action, plain, leaves=leaves)


def _autocast(work: StepWork, half: str, may_have_tf32: bool) -> Action:
    """Attention's math path computes in fp32 whatever it is given. In 16 bits, grouped heads no longer need it."""
    scope, (falls_back, is_grouped) = work.scope, math_attentions(work.scope)
    in_math = work.launches.filter(is_made_in(unfused_attentions(scope), work.launches) & falls_back)
    edits = [precision.autocast(scope, half, in_math.clear() if is_grouped else in_math)]
    edits += [fused_attention(scope, in_math)] if is_grouped else []
    kept = cache(lambda: precision.kept_in_fp32(scope, Forecast(work).traced) if scope.linked.has_shapes else [])

    def memory(blocks: pl.DataFrame) -> pl.DataFrame:
        stays = pl.lit(outermost_calls(scope, blocks["op_id"]).is_in(kept()).fill_null(False))
        blocks = in_half_precision(blocks.with_columns(halves=pl.col("halves") & ~stays))
        return without_scores(blocks) if is_grouped else blocks

    advice = _advice(work, "{setting}." + _OR_TF32, half, may_have_tf32=may_have_tf32)
    recasts = dict.fromkeys(("fp32", "tf32"), half) if utilization(scope).hardware else {}
    return Action("autocast", advice, Change(), recasts=recasts, memory=memory, edits=tuple(edits))


@cause(
    305,
    "GEMMs do not use TF32",
    "They take {gpu_ns} a step in plain fp32. TF32 needs no casts, so here it does better than autocast.",
)
def no_tf32(work: StepWork) -> Found | None:
    if (
        not (work.launches["precision"] == "fp32").any()
        and not (utilization(work.scope).work["precision"] == "fp32").any()
    ):
        return None
    matrix = _dense(work)
    plain = matrix.filter(IS_GEMM, PRECISION == "fp32")
    if plain.is_empty() or not _may_turn_on_tf32(work, matrix):
        return None
    advice = Advice(
        "[{setting}].",
        {None: 'Call torch.set_float32_matmul_precision("high")', "trainer": "Set tf32=True in TrainingArguments"},
    )
    scope, usual = work.scope, "cast" if _is_mixed(matrix) else "autocast"
    recasts = {"fp32": "tf32"} if utilization(scope).hardware else {}
    action = Action(
        "tf32", advice, Change(), recasts=recasts, edits=(precision.tf32(scope, plain),), stands_in_for=usual
    )
    return Found(work.load(plain), [in_kernels(plain)], action, plain)
