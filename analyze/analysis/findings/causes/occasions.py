"""Work that a usual step does not have. Each claims its time, so that the other rules judge what remains."""

from statistics import median_high

import polars as pl

from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.finding import LOOP, Found, cause
from analyze.analysis.findings.places import host_rows
from analyze.analysis.findings.proofs import Proof
from analyze.analysis.occasions.usual import EVALUATION, RESTART, SAVE, WARMUP, usual_of
from analyze.analysis.occasions.warmup import warmup_of
from analyze.analysis.replay.changes import Change, on_gpu, on_host, without_waits
from analyze.analysis.replay.sample import sums_by_step
from analyze.analysis.replay.work import Claim, StepWork
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals

_EACH = "It takes {each_ns}, in {times} of the {steps:step}; a usual step takes {usual_ns}, as traced."
_AS_IN_TRACE = " The saving is for as often as in this trace."


def _removed(work: StepWork, host: Intervals) -> tuple[Change, Claim]:
    launches = work.launched_in(host)
    return on_host(host, 0) + without_waits(host) + on_gpu(launches, 0, 0), Claim(host, launches)


def _occasion(work: StepWork, kind: str, action: str, advice: Advice) -> Found | None:
    usual = usual_of(work.scope)
    if not (occasion := usual.occasions.get(kind)):
        return None
    change, claim = _removed(work, occasion.host)
    evidence = {"each_ns": sum(occasion.step_ns) / occasion.times, "times": occasion.times, "steps": work.scope.steps}
    proof = Proof("occasions", ("added_us",), pl.col("occasion") == kind)
    # Some of it must remain, however rarely it is done.
    found = Action(action, advice, change, is_upper_bound=kind != RESTART)
    return Found(evidence | {"usual_ns": usual.step_ns}, [proof], found, host_rows(work.scope, occasion.host), claim)


@cause(
    1,
    "Warm-up or compilation is inside the window",
    "[The first step takes {times_usual:.1f} times as long as the median of the others.][ Starting the GPU and "
    "compiling or loading kernels take {loading_ns} in all.][ First allocations take {allocating_ns}.][ First calls of "
    "ops, with their plans and autotuning, take {planning_ns}.][ Other set-up takes {set_up_ns}.] That happens once, "
    "so the other findings leave it out.",
    jobs=(),
)
def warmup(work: StepWork) -> Found | None:
    scope, usual = work.scope, usual_of(work.scope)
    if WARMUP not in usual.occasions and not usual.slow_first_steps:
        return None
    spans = usual.occasions[WARMUP].host if WARMUP in usual.occasions else Intervals.none()
    pauses = _pauses_of_first_steps(work)
    change, claim = _removed(work, spans | pauses)
    change += _like_later_steps(work, spans | pauses)
    advice = Advice(
        "Nothing to fix in the job: record after a few warm-up steps[{has_later}, or leave the slow steps out with "
        "--steps]. If it comes back in later steps, shapes change there.",
        has_later=scope.steps > 1,
    )
    first, *others = (scope.slots["slot_end"] - scope.slots["slot_start"]).to_list()
    evidence: dict[str, float | None] = {"times_usual": first / median_high(others) if usual.slow_first_steps else None}
    uncounted = spans
    for name, part in warmup_of(scope)._asdict().items():
        evidence[f"{name}_ns"], uncounted = (part & uncounted).length or None, uncounted - part
    proof = Proof("occasions", ("added_us",), pl.col("occasion") == WARMUP)
    return Found(evidence, [proof], Action("record_later", advice, change, is_free=True), None, claim)


def _pauses_of_first_steps(work: StepWork) -> Intervals:
    """Those of the slow first steps, if no later step has any."""
    first_steps = Intervals.of(work.scope.slots.head(usual_of(work.scope).slow_first_steps))
    return Intervals.none() if (work.pauses - first_steps).length else work.pauses


def _like_later_steps(work: StepWork, removed: Intervals) -> Change:
    """The slow first steps, with what is left of their host and GPU time cut to the others' median."""
    usual, slots, change = usual_of(work.scope), work.scope.slots, Change()
    if not (slow := usual.slow_first_steps):
        return change
    for kind, occasion in usual.occasions.items():
        removed |= occasion.host if kind != WARMUP else Intervals.none()
    starts, ends = as_index(slots["start"]), as_index(slots["end"])
    launches = work.launches.filter(~removed.contains(as_index(work.launches["launch_start"])))
    host_ns = (ends - starts - (work.scope.blocked | removed).within(starts, ends)).tolist()
    gpu_ns = sums_by_step(work.scope, launches, pl.col("dur").sum())[0].tolist()
    for place in range(slow):
        host_left, gpu_left = (min(median_high(times[slow:]) / (times[place] or 1), 1) for times in (host_ns, gpu_ns))
        change += on_host(Intervals.of(slots.slice(place, 1)) - removed, host_left)
        change += on_gpu(launches.filter(step=slots["step"][place]), gpu_left)
    return change


@cause(2, "Saving a checkpoint stops training", _EACH + _AS_IN_TRACE, jobs=LOOP)
def checkpoint_save(work: StepWork) -> Found | None:
    advice = Advice(
        "[{setting}|Save less often, or in the background with torch.distributed.checkpoint.async_save, which writes "
        "another format.]",
        {
            "trainer": "Raise save_steps in TrainingArguments. save_only_model=True writes less, but a run cannot "
            "resume from that.",
            "lightning": "Raise every_n_train_steps of ModelCheckpoint, or save in the background with "
            "plugins=[AsyncCheckpointIO()].",
        },
    )
    return _occasion(work, SAVE, "save_less_often", advice)


@cause(
    3,
    "Evaluation stops training",
    "The model also runs with no backward pass, which is taken for evaluation. " + _EACH + _AS_IN_TRACE,
    jobs=LOOP,
)
def evaluation(work: StepWork) -> Found | None:
    advice = Advice(
        "[{setting}|Evaluate less often, or on fewer samples.]",
        {
            "trainer": "Raise eval_steps in TrainingArguments, or pass a smaller eval_dataset.",
            "lightning": "Raise val_check_interval or lower limit_val_batches in the Trainer.",
        },
    )
    return _occasion(work, EVALUATION, "evaluate_less_often", advice)


@cause(
    4,
    "The data loader restarts at the end of an epoch",
    "A step with an extra fetch waits long for its batch, which is taken for a restart. " + _EACH + _AS_IN_TRACE,
    jobs=LOOP,
)
def loader_restart(work: StepWork) -> Found | None:
    loaders = work.scope.linked.header.settings.loaders
    advice = Advice(
        "[{persists}Its workers persist already, but fetch nothing ahead across epochs. Make epochs longer, with a "
        "sampler that repeats the data.|{setting}|Pass persistent_workers=True to the DataLoader.]"
        "[{restarts} Workers then keep their copy of the dataset, and do not see changes that are made to it.]",
        {"trainer": "Set dataloader_persistent_workers=True in TrainingArguments."},
        persists=(persists := bool(loaders and loaders[0].persistent_workers)),
        restarts=not persists,
    )
    return _occasion(work, RESTART, "persistent_workers", advice)
