"""Matrix work in a precision that this GPU is slow at."""

import polars as pl

from analyze.analysis.common import total
from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.finding import Found, cause
from analyze.analysis.findings.job import JobTraits, job_of
from analyze.analysis.findings.matrix_work import PRECISION, at_attainable, matrix_launches
from analyze.analysis.findings.patterns import is_made_in, unfused_attentions
from analyze.analysis.findings.places import commonest
from analyze.analysis.findings.proofs import in_kernels
from analyze.analysis.findings.wording import Values
from analyze.analysis.memory.changes import in_half_precision
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.replay.changes import Change
from analyze.analysis.replay.work import Claim, StepWork
from analyze.model import fitted
from analyze.model.vocabulary import MATRIX_CLASSES

_WIDESPREAD = 0.1  # of matrix time; with more in plain fp32, the job as a whole lacks autocast
_MIXED = 0.25  # of matrix launches; with more in 16 bits or fewer, the job has mixed precision already
_class = pl.col("class")
_MIXED_PRECISION = {
    None: 'Run under torch.autocast("{device}", dtype=torch.{dtype})[{needs_scaler}, with a GradScaler]',
    "trainer": "Set {short}=True in TrainingArguments",
    "lightning": 'Pass precision="[{is_fp16}16|bf16]-mixed" to the Trainer',
    "deepspeed": 'Set "{short}": {{"enabled": true}} in the DeepSpeed config',
}


def _in_precision(work: StepWork, launches: pl.DataFrame, precision: str) -> Change:
    hardware = utilization(work.scope).hardware
    peak = pl.lit(hardware.tflops.get(precision) if hardware else None, pl.Float64)
    attainable = _class.cast(pl.String).replace_strict(fitted.ATTAINABLE_COMPUTE) * peak
    return at_attainable(work.scope, launches, attainable, fitted.WITH_TENSOR_CORES)


def _advice(work: StepWork, template: str, precision: str, **values: bool) -> Advice:
    is_fp16 = precision == "fp16"
    dtype, needs_scaler = "float16" if is_fp16 else "bfloat16", is_fp16 and work.scope.workload.trains
    return Advice(
        template, _MIXED_PRECISION, short=precision, dtype=dtype, is_fp16=is_fp16, needs_scaler=needs_scaler, **values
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
    action = Action("float16", advice, _in_precision(work, emulated, "fp16"), recasts={"bf16": "fp16"})
    return Found(work.load(emulated), [in_kernels(emulated)], action, claim=Claim(launches=emulated))


@cause(
    300,
    "[{is_mixed}Some matrix work stays in fp32|Matrix work runs in plain fp32]",
    "{fp32_share} of GEMM and convolution time, {gpu_ns} a step, is in fp32 kernels that leave the fast tensor paths "
    "unused[{is_mixed}, {place}].[ The {faster} peak is {gain:.0f} times higher.]",
)
def no_tensor_cores(work: StepWork) -> Found | None:
    dense = matrix_launches(work, *MATRIX_CLASSES).filter(~pl.col("is_sparse_kernel"))
    matrix = dense.filter(_class != "attention")  # it has no fast fp32 form, but autocast covers it too
    plain, job = matrix.filter(PRECISION == "fp32"), job_of(work.scope)
    if plain.is_empty() or not (faster := _fastest(job)):
        return None
    known = matrix.select(PRECISION).drop_nulls().to_series()
    is_mixed = (~known.is_in(["fp32", "tf32", "fp64"])).sum() > _MIXED * len(known)
    if is_mixed and (attentions := unfused_attentions(work.scope)).length:  # torch's math path computes in fp32
        dense, plain = (launches.filter(~is_made_in(attentions, launches)) for launches in (dense, plain))
        if plain.is_empty():
            return None
    may_have_tf32 = job.has_tf32 is True or (job.has_tf32 is None and job.device == "cuda" and not job.is_amd)
    uses_tf32 = (
        work.scope.linked.header.settings.matmul_tf32 or matrix.filter(_class == "gemm", PRECISION == "tf32").height
    )
    in_model = commonest(plain, "phase") not in ("optimizer", "other")
    has_softmax = work.all_launches["purpose"].eq_missing("softmax").any()
    advice = _advice(
        work,
        "[{is_attention}The rest of the model is in 16 bits already. Batched products in fp32 are mostly attention on "
        "its math path: if so, have a fused kernel chosen, by a simpler mask or none|{is_mixed}The rest of the model "
        "is in 16 bits already. Cast these operands to torch.{dtype} too, unless they need the digits|{setting}]. That "
        "changes the precision.[{may_have_tf32} To keep fp32's range and storage, "
        'torch.set_float32_matmul_precision("high") gives most of the gain through TF32.]',
        faster,
        is_mixed=is_mixed,
        is_attention=is_mixed and commonest(plain, "purpose") == "batched_gemm" and in_model and has_softmax,
        may_have_tf32=may_have_tf32 and not uses_tf32,
    )
    # Autocast covers TF32 work too, as convolutions are by default. For a stray fp32 kernel, no one would turn it on.
    covered = ("fp32", "tf32") if total(plain) > _WIDESPREAD * total(matrix) and not is_mixed else ("fp32",)
    halved = dense.filter(PRECISION.is_in(covered)).with_columns(pl.col("moved") / 2)
    hardware = utilization(work.scope).hardware
    recasts = dict.fromkeys(covered, faster) if hardware else {}
    name, memory = ("cast", None) if is_mixed else ("autocast", in_half_precision)
    action = Action(name, advice, _in_precision(work, halved, faster), recasts=recasts, memory=memory)
    gain = hardware.tflops[faster] / hardware.tflops.get("fp32", hardware.tflops[faster]) if hardware else None
    evidence: Values = {
        "fp32_share": total(plain) / (total(matrix) or 1),
        "faster": faster,
        "gain": gain,
        "is_mixed": is_mixed,
    }
    return Found({**work.load(plain), **evidence}, [in_kernels(plain)], action, plain)
