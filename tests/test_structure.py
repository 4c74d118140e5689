"""Rules of the code's layout that import-linter cannot check."""

import ast
from collections import Counter
from pathlib import Path

import analyze

PACKAGE = Path(analyze.__file__).parent
MATCHING = {"contains", "contains_any", "starts_with", "ends_with", "extract", "extract_all"}
# These match letters that stand for purposes, the names of devices, and our own templates.
MAY_USE_RE = ("link/layers/order/", "costs/hardware.py", "analysis/findings/wording.py")


def nodes(*folders):
    for folder in folders:
        for path in (PACKAGE / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                yield path.relative_to(PACKAGE).as_posix(), node


def matches_text(path, node):
    if isinstance(node, ast.Attribute):
        is_polars = node.attr in MATCHING and getattr(node.value, "attr", None) == "str"
        return is_polars or (node.attr in ("search", "match", "fullmatch") and not path.startswith(MAY_USE_RE))
    return isinstance(node, ast.Import) and node.names[0].name == "re" and not path.startswith(MAY_USE_RE)


def test_names_are_matched_in_the_names_package_alone():
    assert any(matches_text(*found) for found in nodes("names"))
    assert {path for path, node in nodes("link", "costs", "analysis") if matches_text(path, node)} == set()


def test_no_two_classes_share_a_name():
    names = Counter(node.name for _, node in nodes(".") if isinstance(node, ast.ClassDef))
    assert names["Report"] == 1
    assert [name for name, count in names.items() if count > 1] == []
