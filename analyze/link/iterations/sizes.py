"""What an iteration worked on, from the shapes of its ops or else the names of its kernels."""

from functools import partial

import polars as pl

from analyze.costs.ops import MATRIX_COSTS, costs_of
from analyze.model.inputs import Inputs
from analyze.model.layout import LARGEST, Layout, first_that_holds
from analyze.model.linked import BATCH
from analyze.model.vocabulary import MATRIX_CLASSES

_SIZES = Layout(
    MATRIX_COSTS.only("rows", "sequences", "keys"), choices=(pl.Int64, "the rows of logits that a sampling op gets")
)
_SMALLEST_VOCABULARY = 200  # a model of bytes has 256 tokens; fewer logits are a classifier's
_MOST_PADDING = 2  # engines capture a graph at least for every power of two
_LIGHT = 0.5  # of the matrix time of the prompt before
_FEWEST_ROUNDS = 3
_part, _dur, _tokens = pl.col("part"), pl.col("dur"), pl.col("tokens")
_ATTENDS, _IS_DENSE = pl.col("class") == "attention", _part == "dense"


def with_sizes(cores: pl.DataFrame, work: pl.DataFrame, inputs: pl.Series, is_denoising: bool) -> pl.DataFrame:
    """Fills what `BATCH` lacks. `work` is the launches, with their `iteration`."""
    cores = cores.join(_signs(work, inputs), on="iteration", how="left", maintain_order="left")
    computed = pl.coalesce("queries", "gemm_rows")
    # A prefill makes logits only for each prompt's last token. As many as tokens says nothing.
    by_logits = pl.when(pl.col("last_rows") < computed).then("last_rows")
    cores = _with_unlisted_decodes(cores, computed, pl.coalesce("choices", by_logits))
    requests = pl.coalesce("requests", "sequences", "choices", by_logits)
    kind = pl.lit("denoise") if is_denoising else pl.coalesce(pl.col("kind").cast(pl.String), _kind(requests, computed))
    cores = cores.with_columns(kind=kind.cast(BATCH.schema["kind"]), requests=requests)

    is_decode, is_prefill = pl.col("kind") == "decode", pl.col("kind") == "prefill"
    is_inferred_decode = is_decode & pl.col("decoding").is_null()
    cores = cores.with_columns(
        tokens=pl.coalesce("tokens", computed, pl.when(is_inferred_decode).then("requests")),
        decoding=pl.coalesce("decoding", pl.when(is_decode).then("requests").when(is_prefill).then(0)),
        context_tokens=pl.coalesce("context_tokens", pl.lit(None) if is_denoising else "keys"),
    )
    # With no shapes, a kernel that takes a thread block for each row still shows how many rows there were.
    by_grid = pl.when(pl.col("row_blocks").is_between(_tokens, _MOST_PADDING * _tokens)).then("row_blocks")
    replayed_rows = pl.when("is_replayed").then(pl.coalesce("replayed_rows", by_grid))
    padded = pl.coalesce("padded_tokens", pl.when(replayed_rows >= _tokens).then(replayed_rows))
    return cores.with_columns(padded_tokens=padded)


def regenerates(cores: pl.DataFrame) -> bool:
    """Whether each round appends its sampled token and runs the whole text again, as without a cache."""
    grows = (_tokens.diff() == pl.col("requests")).fill_null(False)
    repeats = pl.col("appends") & ~pl.col("uploads") & (_tokens.is_not_null() | ~pl.col("writes_cache"))
    rounds = cores.filter(pl.col("samples"), pl.col("kind") == "prefill", grows | repeats).height
    return rounds >= max(_FEWEST_ROUNDS, cores.height / 2)


def _with_unlisted_decodes(cores: pl.DataFrame, computed: pl.Expr, logits: pl.Expr) -> pl.DataFrame:
    """Where a range counts only the prompts, the rows beyond theirs are tokens of requests that decode."""
    prompts, prompt_tokens = pl.col("prompts"), pl.col("prompt_tokens")
    has_own_rows = ~pl.col("is_replayed") & (computed >= prompt_tokens)  # a graph's rows are padded
    beyond = pl.coalesce(pl.when(has_own_rows).then(computed - prompt_tokens), (logits - prompts).clip(0))
    decoded = pl.when(prompts.is_not_null()).then(pl.max_horizontal(beyond, "decoding"))
    kind = pl.when((prompts > 0) & (decoded > 0)).then(pl.lit("mixed")).when(prompts > 0).then(pl.lit("prefill"))
    return cores.with_columns(
        kind=pl.coalesce("kind", kind.cast(BATCH.schema["kind"])),
        requests=pl.coalesce("requests", prompts + decoded),
        decoding=pl.coalesce("decoding", decoded),
        tokens=pl.coalesce("tokens", prompt_tokens + decoded),
    )


def _kind(requests: pl.Expr, tokens: pl.Expr) -> pl.Expr:
    """A decode computes one token for each request. Only an annotation distinguishes a mixed batch from a prefill."""
    has_past = (pl.col("keys") > tokens).fill_null(False) | pl.col("samples")
    looks_like_decode = pl.col("has_decode_kernel") | (pl.col("writes_cache") & (pl.col("is_thin") | "is_replayed"))
    # Without shapes, a loop that feeds its tokens back shows its cache by doing little work in each round.
    is_light = pl.col("matrix_ns") < _LIGHT * pl.col("matrix_ns").cum_max()
    is_one_of_many = is_light & (is_light.mean() > 1 / 2)  # a last, smaller batch is light too
    follows_prompt = (is_one_of_many | (pl.col("is_thin") & pl.col("appends"))) & ~pl.col("uploads")
    return first_that_holds(
        (pl.col("has_encoder"), "prefill"),
        ((tokens == requests) & has_past, "decode"),
        (tokens > requests, "prefill"),
        (pl.col("samples") & (looks_like_decode | follows_prompt), "decode"),
        (pl.col("samples"), "prefill"),
    )


def _signs(work: pl.DataFrame, inputs: pl.Series) -> pl.DataFrame:
    has_own_op = ~pl.col("graph") | pl.col("has_reference")
    shows_sizes = has_own_op & (_ATTENDS | _IS_DENSE | (_part == "sampling"))
    between, work = _between_iterations(work), work.drop_nulls("iteration")
    described = work.select("op", pl.when(shows_sizes).then("inputs_id"), "part")
    work = work.hstack(_SIZES.for_rows(described, partial(_sizes, inputs)))

    def mostly(holds: pl.Expr, among: pl.Expr) -> pl.Expr:
        return _dur.filter(among & holds).sum() > _dur.filter(among).sum() / 2

    is_gemm = (pl.col("class") == "gemm") & ~pl.col("is_helper_kernel")
    rows = pl.col("rows")
    signs = work.group_by("iteration").agg(
        pl.col("sequences", "keys").filter(_ATTENDS).drop_nulls().first(),
        pl.col("choices").drop_nulls().last(),
        queries=rows.filter(_ATTENDS).drop_nulls().first(),
        gemm_rows=pl.when(mostly(rows.is_not_null(), _IS_DENSE)).then(rows.filter(_IS_DENSE).max()),
        last_rows=rows.filter(_IS_DENSE & is_gemm).last(),
        replayed_rows=rows.filter(_IS_DENSE & pl.col("graph")).max(),
        row_blocks=pl.col("blocks").filter(pl.col("is_row_kernel") & pl.col("graph")).min(),
        matrix_ns=_dur.filter(is_gemm | _ATTENDS).sum(),
        samples=(_part == "sampling").any(),
        has_decode_kernel=mostly(pl.col("is_decode_kernel"), _ATTENDS),
        writes_cache=(pl.col("may_write_cache") & pl.col("layer_id").is_not_null()).any(),
        is_thin=mostly(pl.col("is_thin_kernel"), is_gemm),
        is_replayed=mostly(pl.col("graph"), is_gemm),
    )
    return signs.with_columns(**{name: pl.col("iteration").is_in(found.implode()) for name, found in between.items()})


def _between_iterations(work: pl.DataFrame) -> dict[str, pl.Series]:
    """The iterations whose sampled token is added to a tensor (`appends`), and those that begin with `uploads`."""
    iteration = pl.col("iteration")
    landmark = pl.when(_part == "sampling").then(True).when(pl.col("class").is_in(MATRIX_CLASSES)).then(False)
    found = {
        "appends": iteration.forward_fill().filter(pl.col("may_write_cache") & landmark.forward_fill()),
        "uploads": iteration.backward_fill().filter(pl.col("direction").eq_missing("host_to_device")),
    }
    return {name: work.select(chosen.drop_nulls()).to_series() for name, chosen in found.items()}


def _sizes(inputs: pl.Series, op: str | None, inputs_id: int | None, part: str) -> tuple[object, ...]:
    if op is None or inputs_id is None:
        return None, None, None, None
    arguments = Inputs.at(inputs, inputs_id)
    if part == "sampling":
        logits = arguments.shape(0)
        is_logits = len(logits) == 2 and logits[1] >= _SMALLEST_VOCABULARY and logits[0] < LARGEST
        return None, None, None, logits[0] if is_logits else None
    costs = dict(zip(MATRIX_COSTS.fields, costs_of(op, arguments), strict=True))
    return costs["rows"], costs["sequences"], costs["keys"], None
