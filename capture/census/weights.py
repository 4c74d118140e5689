"""The parameters of live modules, also where FSDP has put shards or gathered copies in their place."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..paths import common_ancestor
from .tensors import attributes, pieces_in

# By attribute. The first is FSDP2's record of a parameter, and the second FSDP1's flat parameter.
_GATHERED = ("_unsharded_param", "all_gather_outputs", "_unsharded_inner_tensors", "_sharded_post_forward_param_data")
_FLAT_GATHERED = ("_full_param_padded", "_full_prec_full_param_padded", "_mp_shard")


@dataclass
class Weight:
    module: str
    name: str
    parameter: torch.Tensor  # as an optimizer would hold it
    kept: object  # what this rank holds of it between passes
    trained_share: float
    gathered: list[Any] = field(default_factory=list)
    other_gradients: list[Any] = field(default_factory=list)
    # The tensors that stand for it, or for a part of it, each with its module. A tied weight is in several.
    uses: list[tuple[torch.Tensor, str]] = field(default_factory=list)

    def trained_bytes(self, device: torch.device) -> int:
        return round(self.trained_share * sum(piece.bytes for piece in pieces_in(self.kept) if piece.device == device))


def find_weights(modules: list[tuple[str, nn.Module]], fsdp_records: list[Any]) -> list[Weight]:
    paths = {id(module): path for path, module in modules}
    weights = [*_sharded(fsdp_records, paths), *_flat(modules, paths)]
    known = {id(tensor): weight for weight in weights for tensor, _ in weight.uses}
    for path, module in modules:
        for name, parameter in list(module._parameters.items()):
            # During a pass, FSDP1 puts views of its flat parameter here.
            if parameter is None or nn.parameter.is_lazy(parameter) or not parameter.is_leaf:
                continue
            if id(parameter) not in known:
                known[id(parameter)] = Weight(path, name, parameter, parameter, parameter.requires_grad)
                weights.append(known[id(parameter)])
            if name != "_flat_param":
                known[id(parameter)].uses.append((parameter, path))
    return weights


def _sharded(records: list[Any], paths: Mapping[int, str]) -> Iterator[Weight]:
    for record in map(attributes, records):
        shard, place = record.get("sharded_param"), record.get("_module_info")
        if shard is None or place is None or id(place.module) not in paths:
            continue
        path, whole = paths[id(place.module)], record.get("_unsharded_param")
        yield Weight(
            path,
            place.param_name,
            shard,
            kept=shard,
            trained_share=shard.requires_grad,
            gathered=[record.get(name) for name in _GATHERED],
            other_gradients=[getattr(whole, "grad", None), record.get("unsharded_accumulated_grad")],
            uses=[(tensor, path) for tensor in (shard, whole) if tensor is not None],
        )


def _flat(modules: list[tuple[str, nn.Module]], paths: Mapping[int, str]) -> Iterator[Weight]:
    for _, module in modules:
        flat = attributes(vars(module).get("_handle")).get("flat_param")
        if flat is None or "_param_infos" not in (record := attributes(flat)):
            continue
        owners = [paths.get(id(part.module), "") for part in record["_param_infos"]]
        path, shard, originals = common_ancestor(owners), record.get("_local_shard", flat), record.get("_params") or []
        share = float(flat.requires_grad)
        if originals and (parts := record.get("_shard_param_infos")):  # with `use_orig_params`, some may be frozen
            sizes = (part.numel_in_shard or 0 for p, part in zip(originals, parts, strict=False) if p.requires_grad)
            share = sum(sizes) / max(shard.numel(), 1)
        yield Weight(
            path,
            "_flat_param",
            flat,
            kept=shard,
            trained_share=share,
            gathered=[record.get(name) for name in _FLAT_GATHERED],
            other_gradients=[record.get("_saved_grad_shard"), record.get("_cpu_grad"), *(p.grad for p in originals)],
            uses=[(flat, path), *zip(originals, owners, strict=False)],
        )
