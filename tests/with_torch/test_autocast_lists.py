"""Our patterns for what autocast does to an op, against the lists in torch's own header."""

import re
from pathlib import Path

import polars as pl
import pytest
import torch

from analyze.known.actions import has_trait

HEADER = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text(encoding="utf-8")


def listed(*macros):
    bodies = (re.search(rf"#define AT_FORALL_{macro}\(_\)(.*?)\n\n", HEADER, re.S)[1] for macro in macros)
    return pl.Series(sorted({f"aten::{name}" for body in bodies for name in re.findall(r"_\((\w+)", body)}))


@pytest.mark.parametrize(
    ("macros", "trait", "other"),
    [
        (["LOWER_PRECISION_FP"], "autocast_lowers", "autocast_raises"),
        (["FP32", "FP32_SET_OPT_DTYPE"], "autocast_raises", "autocast_lowers"),
    ],
)
def test_each_listed_op_has_its_trait_and_not_the_other(macros, trait, other):
    names = listed(*macros)
    assert len(names) > 20
    assert names.filter(~has_trait(trait, names) | has_trait(other, names)).to_list() == []
