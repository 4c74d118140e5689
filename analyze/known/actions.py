"""The entries of names/actions.toml."""

import polars as pl

from analyze.names.patterns import data_file, matching

# What the templates of risks can name. An action's advice has those that hold.
RISK_VALUES: dict[str, float | str | None] = dict.fromkeys(("is_fp16", "varies", "compiles", "is_read"))


def has_trait(trait: str, names: pl.Series) -> pl.Series:
    """For each of these names of ops or kernels."""
    return matching(data_file("actions")["trait"][trait], names)


def risk_of(action: str) -> str | None:
    """A template, which can name the values of the action's advice."""
    risk: str | None = data_file("actions")["risk"].get(action)
    return risk


def effect_of(action: str) -> tuple[str, str]:
    """What `--apply` does, and why it might have nothing to change."""
    effect, why_idle = data_file("actions")["effect"][action]
    return effect, why_idle
