"""The tree of a model's modules, keyed by dotted path."""

from msgspec import Struct

from analyze.model.errors import UnreadableError

DEFAULT_STACK = "layers"  # the name of a run of layers that has none of its own
# A module's path spells out those around it, so a tree takes the square of its depth. Python's own limit of 1,000
# frames stops calls of modules, at three frames each, before this.
MOST_DEPTH = 400


class Module(Struct):
    category: str
    parent: str | None = None
    stack: str | None = None  # with `layer`: the layer that it is, or is in
    layer: int | None = None


Tree = dict[str, Module]  # in the order of first calls


def check_depth(depth: int) -> None:
    if depth > MOST_DEPTH:
        raise UnreadableError(
            f"its modules nest more than {MOST_DEPTH} levels deep. Record it again without stacks and module ranges."
        )


def prefixes(path: str) -> list[str]:
    """Longest first."""
    check_depth(path.count(".") + 1)
    return [path[:dot] for dot in range(len(path) - 1, 0, -1) if path[dot] == "."]


def lineage(path: str | None, tree: Tree) -> list[str]:
    """The module and its ancestors, outermost first."""
    paths: list[str] = []
    while path is not None:
        paths.append(path)
        path = tree[path].parent
    check_depth(len(paths))
    return paths[::-1]


def in_tree_order(tree: Tree) -> list[str]:
    """Each module before its children, and siblings as they were first called."""
    first_call = {path: index for index, path in enumerate(tree)}
    return sorted(tree, key=lambda path: [first_call[above] for above in lineage(path, tree)])
