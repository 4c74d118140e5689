"""Read a serving engine's annotations, by the patterns in serving.toml."""

import re
from typing import NamedTuple

import polars as pl

from analyze.names.patterns import compiled, data_file, first_label

_FIGURE = re.compile(r"(\w+)=([0-9]+)(?:/([0-9]+))?")  # after the slash, what it was padded to
_MOST_DIGITS = 12  # a longer number is no count of tokens


class Batch(NamedTuple):
    """What one iteration worked on. None is unknown."""

    kind: str | None = None
    requests: int | None = None
    decoding: int | None = None  # requests that are past their prompt
    tokens: int | None = None
    padded_tokens: int | None = None
    context_tokens: int | None = None  # of all requests together, the new ones included
    # Only where a range leaves out the tokens of the requests that decode.
    prompts: int | None = None
    prompt_tokens: int | None = None


def batch_of(range_name: str, engine: str | None = None) -> Batch | None:
    """None if this is no engine's range around an iteration."""
    patterns = data_file("serving")["iteration"]
    for pattern in patterns["counted"]:
        if found := re.fullmatch(pattern, range_name):
            return _counted({key: _count(digits) for key, digits in found.groupdict().items()})
    for pattern in patterns["listed"]:
        if found := re.fullmatch(pattern, range_name):
            (kind,) = first_label(patterns["modes"], [found["mode"]])
            if kind is None:
                return None
            batch = _listed(kind, found["figures"], is_one_token_each=found["mode"] == "DECODE")
            return _sure_figures(batch) if engine in patterns["partly_listed_by"] else batch
    return Batch() if re.fullmatch(patterns["bare"], range_name) else None


def _count(digits: str | None) -> int | None:
    return int(digits) if digits and len(digits) <= _MOST_DIGITS else None


def _sum(*counts: int | None) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if len(known) == len(counts) else None


def _counted(figures: dict[str, int | None]) -> Batch:
    prompts, decoding = figures["prompts"], figures["decoding"]
    kind = "mixed" if prompts and decoding else "prefill" if prompts else "decode" if decoding else None
    return Batch(
        kind,
        requests=_sum(prompts, decoding),
        decoding=decoding,
        tokens=_sum(figures["prompt_tokens"] if prompts else 0, figures.get("decode_tokens", decoding)),
        context_tokens=_sum(figures.get("prompt_context"), figures.get("decode_context")),
    )


def _listed(kind: str, text: str, is_one_token_each: bool) -> Batch:
    found = _FIGURE.findall(text)
    figures = {key: _count(digits) for key, digits, _ in found}

    def total(*keys: str) -> int | None:
        return _sum(*(figures[key] for key in keys if key in figures)) or None

    requests = figures.get("bs")
    if kind == "decode" and figures.get("p"):  # ATOM calls an iteration with prompts in it a decode too
        kind = "mixed"
    tokens = total("c_sq", "g_sq") or total("toks", "tok") or (requests if is_one_token_each else None)
    padded = next((_count(digits) for key, _, digits in found if key == "bs"), None)
    return Batch(
        kind,
        requests,
        decoding={"prefill": 0, "decode": requests, "mixed": total("g", "d")}[kind],
        tokens=tokens,
        padded_tokens=padded * tokens // requests if padded and tokens and requests else None,
        context_tokens=total("c_sk", "g_sk", "sk"),
    )


def _sure_figures(listed: Batch) -> Batch:
    if listed.kind == "prefill":
        return Batch(prompts=listed.requests, prompt_tokens=listed.tokens)
    return listed._replace(tokens=None, prompts=0, prompt_tokens=0) if listed.kind == "decode" else listed


def engine_of(names: pl.Series) -> str | None:
    """From all the names in a trace."""
    engines: list[list[str]] = data_file("serving")["engines"]
    return next((engine for engine, pattern in engines if names.str.contains(pattern).any()), None)


def shows_diffusion(names: pl.Series) -> bool:
    return bool(names.str.contains(data_file("serving")["model"]["is_diffusion"]).any())


def writes_cache(op: str) -> bool:
    return bool(compiled(data_file("serving")["model"]["writes_cache"]).search(op))
