"""The module tree from ranges that give each call's category and path."""

from collections import Counter

import polars as pl

from analyze.link.modules.tree import DEFAULT_STACK, Module, Tree, lineage, prefixes
from analyze.model.forest import Forest
from analyze.model.indices import NO_ROW
from analyze.names.modules import blocks_and_stages, final_index, indices

_ROOT = "(root)"


def tree_from_ranges(calls: Forest) -> tuple[pl.Series, Tree]:
    """Each call's path, and the tree. The calls have a `category` and a `path`."""
    categories, paths = calls.spans["category"], calls.spans["path"].replace("", _ROOT)
    first_calls = _first_calls(calls, paths)
    tree = {paths[row]: Module(categories[row]) for row in first_calls}
    for path, module in tree.items():
        module.parent = next((prefix for prefix in prefixes(path) if prefix in tree), None)
    for row in first_calls:  # paths that say nothing of their parent nest as their calls do
        path, above = paths[row], int(calls.parent[row])
        if tree[path].parent is None and above != NO_ROW and path not in lineage(paths[above], tree):
            tree[path].parent = paths[above]
    if any(module.category == "layer" for module in tree.values()):
        _number_marked_layers(tree)
    else:
        _number_indexed_paths(tree)
    return paths, tree


def _first_calls(calls: Forest, paths: pl.Series) -> list[int]:
    rows = calls.spans.select("start").with_columns(path=paths).with_row_index()
    return rows.sort("start", "index").unique("path", keep="first", maintain_order=True)["index"].to_list()


def _number_marked_layers(tree: Tree) -> None:
    """A module is in the outermost layer around it. Layers whose paths end in no number count in order."""
    places: dict[str, tuple[str, int]] = {}
    unnumbered: Counter[str] = Counter()
    for path, module in tree.items():
        layer = next((above for above in lineage(path, tree) if tree[above].category == "layer"), None)
        if layer is None:
            continue
        if layer not in places:
            if numbered := final_index(layer):
                places[layer] = numbered[0] or DEFAULT_STACK, numbered[1]
            else:
                stack = layer.rpartition(".")[0] or DEFAULT_STACK
                places[layer] = stack, unnumbered[stack]
                unnumbered[stack] += 1
        module.stack, module.layer = places[layer]


def _number_indexed_paths(tree: Tree) -> None:
    """With no range marked as a layer, the first index in a path that takes several values is one.

    If it numbers stages, the index of the blocks in them is, even where a stage has only one.
    """
    indexed = {path: indices(path) for path in tree}
    lengths = Counter(holder for holder, _ in {place for places in indexed.values() for place in places})
    staged = dict(filter(None, map(blocks_and_stages, tree)))
    stages = set(staged.values())
    lists = {holder for holder, length in lengths.items() if length > 1 or holder in staged} - stages
    placed = {}
    for path, places in indexed.items():
        if in_lists := [(holder, index) for holder, index in places if holder in lists]:
            placed[path] = in_lists[0]
    stack_of = _stacks_of_lists(list(dict.fromkeys(placed.values())))
    for path, (holder, index) in placed.items():
        tree[path].stack, tree[path].layer = stack_of[holder], index


def _stacks_of_lists(calls: list[tuple[str, int]]) -> dict[str, str]:
    """Lists that take turns, as in attentions.0, mlps.0, attentions.1, hold the parts of one stack's layers."""
    stack_of: dict[str, str] = {}
    for at, (holder, index) in enumerate(calls):
        previous, previous_index = calls[at - 1]
        takes_turns = at > 0 and previous_index == index and (previous, index + 1) in calls[at:]
        stack_of.setdefault(holder, stack_of[previous] if takes_turns else holder or DEFAULT_STACK)
    return stack_of
