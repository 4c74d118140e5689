"""Numbers as people type them: 7e9, 7B, 350M, 7,000,000,000 or 7_000."""

import re
from decimal import Decimal

from analyze.model.errors import AnalyzeError

_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12, "p": 15}  # of ten
_NUMBER = re.compile(r"(?P<digits>[+-]?[\d.][\d.,_]*(?:e[+-]?\d{1,3})?) ?(?P<suffix>[kmbgtp]?)", re.I | re.A)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(?P<decimals>\.\d*)?")


def typed_number(flag: str, typed: str | float) -> float:
    if not isinstance(typed, str):
        return typed
    mistake = AnalyzeError(f"{flag} is {typed!r}, which is not a number. Write it as 7e9, 7B, 350M or 7,000,000,000.")
    if not (found := _NUMBER.fullmatch(typed.strip())):
        raise mistake
    digits, suffix = found["digits"], found["suffix"]
    if digits.count(",") == 1 and "." not in digits:
        _refuse_decimal_comma(flag, digits, suffix)
    if "," in digits and not _THOUSANDS.fullmatch(digits):
        raise mistake
    try:
        return float(Decimal(digits.replace(",", "")).scaleb(_POWERS[suffix.lower()]))  # 1.1B is then exact
    except ArithmeticError:
        raise mistake from None


def _refuse_decimal_comma(flag: str, digits: str, suffix: str) -> None:
    """4,096 is a count. But 1,5 is no group of thousands, and 1,300B is more likely 1.3B than 1.3T."""
    if suffix or not _THOUSANDS.fullmatch(digits):
        decimal, whole = (digits.replace(",", mark) + suffix for mark in (".", ""))
        raise AnalyzeError(f"{flag} is {digits}{suffix}, and its comma is ambiguous. Write {decimal} or {whole}.")


def typed_list(flag: str, typed: str) -> list[float]:
    """Commas part the numbers here, so they cannot group digits too."""
    parts = [part.strip() for part in typed.split(",")]
    if any(re.match(r"0\d\d", part) for part in parts[1:]):
        raise AnalyzeError(f"{flag} is {typed}, and its commas are ambiguous. Write 1000,2000 or 1k,2k.")
    return [typed_number(f"A value of {flag}", part) for part in parts]
