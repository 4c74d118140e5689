"""The module tree from stack frames, which name instances such as `Linear_7` and give no paths."""

from collections import Counter, defaultdict

import polars as pl

from analyze.link.modules.tree import DEFAULT_STACK, Module, Tree, lineage
from analyze.model.forest import Forest
from analyze.model.indices import NO_ROW
from analyze.names.modules import class_of, instances

_PARTS_OF_BLOCK = 2  # a mixer and an MLP


def tree_from_frames(calls: Forest, names: pl.Series) -> tuple[pl.Series, Tree]:
    """Each call's path, which is the chain of instances that leads to it, and the tree."""
    called, parents = instances(names).to_list(), calls.parent.tolist()
    paths = [""] * len(calls)
    tree: Tree = {}
    first_path: dict[str, str] = {}
    for row in calls.start.argsort(kind="stable").tolist():
        instance = called[row]
        parent = None if parents[row] == NO_ROW else paths[parents[row]]
        # A rerun under checkpointing starts in the middle of the tree.
        path = paths[row] = f"{parent}.{instance}" if parent else first_path.get(instance, instance)
        first_path.setdefault(instance, path)
        if path not in tree:
            tree[path] = Module(class_of(path).category, parent)
    _mark_layers(tree, _LayerSearch(tree).places())
    return pl.Series(paths, dtype=pl.String), tree


class _LayerSearch:
    """Layers are the outermost siblings that hold modules and repeat, looking through containers."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._candidates: defaultdict[str | None, list[str]] = defaultdict(list)  # by the module that holds them
        self._child_counts = Counter(module.parent for module in tree.values())
        for path, module in tree.items():
            if self._child_counts[path] and not (class_of(path).is_container or class_of(path).is_one_convolution):
                holders = [above for above in lineage(module.parent, tree) if not class_of(above).is_container]
                self._candidates[holders[-1] if holders else None].append(path)

    def places(self) -> dict[str, tuple[str, int]]:
        """The stack and index of each module that is a layer."""
        places: dict[str, tuple[str, int]] = {}
        holders_left: list[str | None] = [None]
        while holders_left:
            holder = holders_left.pop()
            layers = [path for path in self._repeated(holder) if not self._holds_stack(path)]
            if self._are_halves(layers) or self._are_too_few(layers, holder) or any(map(self._holds_blocks, layers)):
                return {}  # their number would not be the model's depth, so that is left to inference
            stack = holder.rpartition(".")[2] if holder else DEFAULT_STACK
            places |= {path: (stack, index) for index, path in enumerate(layers)}
            holders_left += [path for path in self._candidates[holder] if path not in places]
        return places

    def _repeated(self, holder: str | None) -> list[str]:
        candidates = self._candidates[holder]
        counts = Counter(class_of(path).name for path in candidates)
        alike = [path for path in candidates if counts[class_of(path).name] > 1]
        named_as_layers = [path for path in candidates if class_of(path).is_layer]
        if any(path in alike for path in named_as_layers):
            return named_as_layers  # a hybrid has layers of several classes
        # Two of a kind may be an attention's adapters or a pair of heads; layers are most of their holder.
        held = self._modules_inside([holder]) if holder else 0
        return alike if self._modules_inside(alike) >= held / 2 else []

    def _holds_stack(self, path: str) -> bool:
        """As an encoder and a decoder of one class do, or two text encoders further down."""
        if class_of(path).is_layer:
            return self._is_stage(path)
        holds_layers = any(class_of(inner).is_layer for inner in self._repeated(path))
        return holds_layers or any(map(self._holds_stack, self._candidates[path]))

    def _is_stage(self, path: str) -> bool:
        """It is called a layer, but holds whole blocks that are built alike, as in Swin."""
        blocks = [
            inner
            for inner in self._candidates[path]
            if class_of(inner).is_layer
            and class_of(inner).category == class_of(inner).name  # so no attention, MLP or expert
            and len(self._candidates[inner]) >= _PARTS_OF_BLOCK
        ]
        builds = [tuple(class_of(part).name for part in (block, *self._candidates[block])) for block in blocks]
        return len(set(builds)) < len(builds)

    def _holds_blocks(self, path: str) -> bool:
        """Further down, with other blocks beside them, as in MobileViT."""
        return any(self._is_stage(inner) or self._holds_blocks(inner) for inner in self._candidates[path])

    def _are_halves(self, layers: list[str]) -> bool:
        """Each only wraps one module, which is the attention in some and not in others, as in LeViT."""
        if not all(self._child_counts[path] == 1 for path in layers):
            return False
        return {self._wraps_attention(path) for path in layers} == {True, False}

    def _wraps_attention(self, path: str) -> bool:
        parts = self._candidates[path]
        return class_of(path).category == "attention" or (len(parts) == 1 and self._wraps_attention(parts[0]))

    def _are_too_few(self, layers: list[str], holder: str | None) -> bool:
        """Their stages hold as many blocks of a class that is not called a layer, as in SwiftFormer."""
        stages = {self._tree[path].parent for path in layers} - {holder}
        beside = [path for path in self._candidates[holder] if self._tree[path].parent in stages]
        others = Counter(class_of(path).name for path in set(beside) - set(layers))
        return any(count >= len(layers) for count in others.values())

    def _modules_inside(self, holders: list[str]) -> int:
        prefixes = tuple(f"{holder}." for holder in holders)
        return sum(path.startswith(prefixes) for path in self._tree) if prefixes else 0


def _mark_layers(tree: Tree, places: dict[str, tuple[str, int]]) -> None:
    for holder in {above for path in places for above in lineage(tree[path].parent, tree)}:
        tree[holder].category = class_of(holder).name  # an EmbeddingModel is no embedding
    for path, module in tree.items():
        if path in places:
            module.category = "layer"
        if layer := next((above for above in lineage(path, tree) if above in places), None):
            module.stack, module.layer = places[layer]
