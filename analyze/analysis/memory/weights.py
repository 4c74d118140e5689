"""A model's weights, as the arguments of its ops show them."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import polars as pl

from analyze.analysis.memory.passes import Passes, find_passes
from analyze.analysis.scope import Scope, once_for_steps
from analyze.known.memory import op_is, positions
from analyze.model.dtypes import is_floating, short_name
from analyze.model.inputs import Inputs
from analyze.model.layout import NEVER

_LARGEST_WEIGHT = 1 << 40  # bytes; no GPU holds more
_start = pl.col("start")


class Weight(NamedTuple):
    module: str | None
    layer_id: int | None
    dims: list[int]
    dtype: str | None
    bytes: int


def _key(dims: list[int]) -> str:
    """The same for a tensor and its transpose."""
    return ",".join(map(str, sorted(size for size in dims if size != 1)))


class Weights:
    def __init__(self, scope: Scope, passes: Passes) -> None:
        """`passes` are in times."""
        self._linked, self._passes = scope.linked, passes
        self._rows: set[int] = set()  # of the data that weights are multiplied with
        self.trained = self._with_gradients()
        self._keys_in_use = {_key(weight.dims) for weight in self.trained}
        self._tables: set[str] = set()  # those of embeddings, which a head may share
        self._stored: list[Weight] = []  # what forward takes as weights, with repeats
        self._in_forward()

    def has_shape(self, dims: list[int]) -> bool:
        return _key(dims) in self._keys_in_use

    def are_all(self, shapes: list[list[int]]) -> bool:
        """Whether an op with these arguments works on weights alone, as a cast does."""
        is_data = (len(dims) == 2 and not self._rows.isdisjoint(dims) for dims in shapes)
        return bool(shapes) and all(map(self.has_shape, shapes)) and not any(is_data)

    def hold_weights(self, blocks: pl.DataFrame) -> pl.Series:
        """Whether each block is a weight's cast, gradient or such. A batch can have as many rows as a weight has."""
        linked, dims, rows = self._linked, pl.col("dims").list, list(self._rows)
        may_be_data = (dims.len() == 2) & (dims.first().is_in(rows) | dims.last().is_in(rows))
        is_copy = op_is("copies", linked.names[linked.ops["name_id"][blocks["op_id"]]])
        is_packed = op_is("packs_weights", blocks["holder"]) & (dims.len() == 1) & (pl.col("dtype") != "uint8")
        return blocks.select(
            (pl.col("has_weights_shape") & (~may_be_data | is_copy) | is_packed).fill_null(False)
        ).to_series()

    def _with_gradients(self) -> list[Weight]:
        """In the backward pass that stores most. A trace can begin or end in the midst of one."""
        ops = self._linked.ops
        stores = ops.select("start", "inputs_id", "module_id", "layer_id").filter(ops["stores_gradient"])
        stores = stores.with_columns(run=self._passes.run_at(stores["start"].to_numpy())).drop_nulls("inputs_id")
        if stores.is_empty():
            return []
        fullest = stores.filter(run=stores.group_by("run").len().sort("len", "run")["run"][-1])
        rows = fullest.select(self._linked.module(), "layer_id", "inputs_id").rows()
        found = (_weight(module, layer, Inputs.at(self._linked.inputs, inputs), 0) for module, layer, inputs in rows)
        return [weight for weight in found if weight]

    def _in_forward(self) -> None:
        """Of one forward pass. A module that is called again has the same weights."""
        linked, places = self._linked, positions("weight")
        name_ids = (linked.names.is_in(list(places)) | op_is("is_compiled", linked.names)).arg_true()
        columns = "name_id", "parent_id", "start", "end", "phase", "inputs_id", "module_id", "layer_id"
        calls = linked.ops.select(*columns, call="module_call_id")
        calls = calls.filter(pl.col("name_id").is_in(name_ids.implode()), phase="forward")
        in_aten = pl.lit(linked.ops["is_aten"]).gather(pl.col("parent_id")).fill_null(False)
        calls = calls.filter(~in_aten)
        for name, inputs_id in calls.select(linked.name(), "inputs_id").unique().rows():
            if places.get(name) and len((inputs := Inputs.at(linked.inputs, inputs_id)).shape(places[name])) == 2:
                self._rows.add(prod(inputs.shape(places[name] - 1)[:-1]) % NEVER)
        calls = calls.filter(_start.is_between(*self._one_forward_pass(calls["start"])))
        calls = calls.filter(pl.col("call").eq_missing(pl.col("call").first().over("module_id")))
        calls = calls.select(linked.name(), linked.module(), "layer_id", "inputs_id", "start", "end")
        compiled_until = 0
        for name, module, layer_id, inputs_id, start, end in calls.sort("start").rows():
            inputs = Inputs.at(linked.inputs, inputs_id)
            if name not in places:  # compiled code takes the weights as arguments, and its ops get casts of them
                compiled_until = end
                floats = (place for place in inputs.tensors() if is_floating(inputs.dtype(place)))
                stored = (_weight(module, layer_id, inputs, place) for place in floats)
                self._stored += [weight for weight in stored if weight and len(weight.dims) <= 2]
            elif weight := _weight(module, layer_id, inputs, places[name]):
                data = inputs.shape(places[name] - 1) if places[name] else []
                if len(weight.dims) == len(data) > 2 and name == "aten::matmul":
                    continue  # both are activations, as in attention
                self._keys_in_use.add(_key(weight.dims))
                self._stored += [weight] if start >= compiled_until else []
                self._tables |= set() if places[name] else {_key(weight.dims)}

    def _one_forward_pass(self, call_starts: pl.Series) -> tuple[int, int]:
        starts, ends, _ = self._passes
        if len(starts):  # the one with most calls
            runs = Counter(self._passes.run_at(call_starts.to_numpy()).tolist())
            run = min(max(runs, key=runs.__getitem__, default=0), len(starts) - 1)
            return int(ends[run - 1]) if run else 0, int(starts[run])
        spans = self._linked.iterations if self._linked.iterations.height else self._linked.steps
        return spans["start"][0], spans["end"][0]

    def frozen(self) -> Iterator[tuple[Weight, bool]]:
        """Those that forward uses and that get no gradient, each with whether it may be data, or a repeat."""
        trained = Counter(_key(weight.dims) for weight in self.trained)
        in_trained_module = {(weight.module, _key(weight.dims)) for weight in self.trained}
        uses: Counter[str] = Counter()
        for weight in sorted(self._stored, key=lambda one: (one.module, _key(one.dims)) not in in_trained_module):
            key = _key(weight.dims)
            uses[key] += 1
            is_tied = key in self._tables and key in trained
            if uses[key] > trained[key] and not is_tied:
                may_be_tied = key in self._tables and uses[key] > 1
                yield weight, key in trained or may_be_tied or key not in self._keys_in_use


weights_of = once_for_steps(lambda scope: Weights(scope, find_passes(scope)))


def _weight(module: str | None, layer_id: int | None, inputs: Inputs, position: int) -> Weight | None:
    if not 0 < (size := inputs.size(position)) < _LARGEST_WEIGHT:
        return None
    return Weight(module, layer_id, inputs.shape(position), short_name(inputs.dtype(position)), size)
