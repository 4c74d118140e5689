"""Class kernels by the rules in classes.toml and the user's, which have the same format and can give costs too."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomli

from analyze.model.errors import AnalyzeError
from analyze.model.vocabulary import CLASSES, MATRIX_CLASSES
from analyze.names.arithmetic import Arithmetic, parse
from analyze.names.patterns import IGNORE_CASE, compiled, data_file, finder, searched

FORMAT = 2
_CLASS_KEYS = ("class", "op", "kernel")
_COST_KEYS = ("flops", "bytes", "precision")  # from version 2
_PRECISIONS = ("fp64", "fp32", "tf32", "bf16", "fp16", "fp8", "fp4", "int8")
_EXAMPLE = "Write `version = 2`, then for each rule `[[rule]]`, `class = \"gemm\"` and `kernel = 'regex'`."
# Inside the optimizer, work of these classes is its update.
_UPDATE_CLASSES = ("elementwise", "reduction", "memory", "other")


class ClassRule(NamedTuple):
    label: str
    op: str | None
    kernel: str | None
    flops: Arithmetic | None = None
    bytes: Arithmetic | None = None
    precision: str | None = None

    @property
    def key(self) -> tuple[str | None, ...]:
        formulas = (f"{formula.where} {formula.text}" if formula else None for formula in (self.flops, self.bytes))
        return self.label, self.op, self.kernel, self.precision, *formulas

    def matches(self, op: str | None, kernel: str) -> bool:
        if self.op and not (op and _is_in(self.op, op)):
            return False
        return not self.kernel or _is_in(self.kernel, kernel)


def _is_in(pattern: str, name: str) -> bool:
    return bool(compiled(pattern, re.IGNORECASE).search(searched(name)))


def classify(op: str | None, kernel: str, in_optimizer: bool, own_rules: list[ClassRule]) -> str:
    for rule in own_rules:
        if rule.matches(op, kernel):
            return rule.label
    label = _built_in_class(op, kernel)
    return "optimizer" if in_optimizer and label in _UPDATE_CLASSES else label


def costing_rule(op: str, own_rules: Sequence[ClassRule]) -> ClassRule | None:
    return next((rule for rule in own_rules if (rule.flops or rule.bytes) and rule.op and _is_in(rule.op, op)), None)


def _built_in_class(op: str | None, kernel: str) -> str:
    for rule in data_file("classes")["rule"]:
        fits_op = "op" not in rule or (op and finder(IGNORE_CASE + rule["op"])(op))
        if fits_op and ("kernel" not in rule or finder(IGNORE_CASE + rule["kernel"])(kernel)):
            return str(rule["class"])
    return "other"


def load_rules(path: Path) -> list[ClassRule]:
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw), errors="replace")  # TOML starts with ASCII, as JSON does
        return _rules(tomli.loads("\n".join(text.splitlines())), path)
    except OSError as error:
        raise AnalyzeError(f"{path}: {error.strerror}. Check the path given to --rules.") from None
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise AnalyzeError(f"{path}: not valid TOML: {error}. Put regular expressions in 'single quotes'.") from None
    except ValueError as error:
        raise AnalyzeError(f"{path}: {error}") from None


def _rules(document: dict[str, Any], path: Path) -> list[ClassRule]:
    stated, entries = document.get("version", 1), document.get("rule")
    version = next((known for known in range(1, FORMAT + 1) if str(stated) in (str(known), f"{known}.0")), None)
    if version is None:
        raise ValueError(f"its version is {stated!r}, and this release reads 1 to {FORMAT}. Upgrade kinetoscope.")
    if unknown := document.keys() - {"version", "rule"}:
        raise ValueError(f"unknown key {min(unknown)!r}. {_EXAMPLE}")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError(f"it has no [[rule]] tables. {_EXAMPLE}")
    rules = []
    for number, entry in enumerate(entries, 1):
        rule = _rule(entry, f"rule {number}")
        if given := [key for key in _COST_KEYS if key in entry]:
            if version == 1:
                raise ValueError(
                    f"rule {number} has {given[0]}, which version 1 lacks. Write `version = 2` at the top."
                )
            rule = _with_costs(rule, entry, f"rule {number}", path)
        rules.append(rule)
    return rules


def _rule(entry: dict[str, Any], where: str) -> ClassRule:
    if unknown := entry.keys() - {*_CLASS_KEYS, *_COST_KEYS}:
        raise ValueError(f"{where} has the unknown key {min(unknown)!r}. Use {', '.join(_CLASS_KEYS + _COST_KEYS)}.")
    label = str(entry.get("class", "")).strip().lower().replace("normalization", "normalisation")
    if label not in CLASSES:
        from difflib import get_close_matches

        close = get_close_matches(label, CLASSES, 1)
        hint = f"Did you mean {close[0]}?" if close else f"Use one of {', '.join(CLASSES)}."
        raise ValueError(f"{where} has the unknown class {label!r}. {hint}")
    op, kernel = (_pattern(entry.get(key), f"{where}'s {key}") for key in ("op", "kernel"))
    if not (op or kernel):
        raise ValueError(f"{where} would match everything. Give it an op or a kernel pattern.")
    return ClassRule(label, op, kernel)


def _with_costs(rule: ClassRule, entry: dict[str, Any], where: str, path: Path) -> ClassRule:
    if rule.op is None:
        raise ValueError(f"{where} gives costs but no op, and only ops have shapes. Give it an op pattern.")
    if rule.label in MATRIX_CLASSES and "flops" not in entry:
        raise ValueError(f"{where} gives costs for {rule.label} but no flops. Add a formula for flops.")
    if rule.label not in MATRIX_CLASSES and (
        key := next((key for key in ("flops", "precision") if key in entry), None)
    ):
        classes = ", ".join(MATRIX_CLASSES)
        raise ValueError(f"{where} has {key}, which only {classes} have. Change its class, or give only bytes.")
    precision = str(entry["precision"]).strip().lower() if "precision" in entry else None
    if precision not in (None, *_PRECISIONS):
        raise ValueError(f"{where} has the unknown precision {precision!r}. Use one of {', '.join(_PRECISIONS)}.")
    flops, moved = (_formula(entry.get(key), f"{where}'s {key}", path) for key in ("flops", "bytes"))
    return rule._replace(flops=flops, bytes=moved, precision=precision)


def _formula(text: Any, where: str, path: Path) -> Arithmetic | None:
    if text is None:
        return None
    if isinstance(text, bool) or not isinstance(text, str | int | float):
        raise ValueError(f"{where} is {text!r}. Write arithmetic in quotes, such as '2 * numel(0) * dim(1, 0)'.")
    try:
        return parse(str(text), f"{where} in {path.name}")
    except ValueError as error:
        raise ValueError(f"{where} {error}") from None


def _pattern(text: Any, where: str) -> str | None:
    if text is None:
        return None
    if not isinstance(text, str) or not text:
        raise ValueError(f"{where} is {text!r}. Write a regular expression in quotes.")
    try:
        return compiled(text, re.IGNORECASE).pattern
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{where} is not a regular expression: {error}. Escape ( [ and + with a backslash.") from None
