"""Images with their channels last, as cuDNN's kernels want them."""

import polars as pl

from analyze.analysis.forecast.kernels import CLASS_OF, NS, Edit, EditOrder, call_names, changed, with_copies
from analyze.analysis.forecast.speeds import computing_ns, library_ns, streaming_ns, with_work_times
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.scope import Scope
from analyze.known.actions import has_trait
from analyze.model import fitted
from analyze.model.inputs import Inputs
from analyze.model.layout import Layout

_IS_IMAGE = Layout(is_image=(pl.Boolean, "its op's first argument is an image or a volume, or is unknown"))
_FEWEST_SIGNS = 0.25  # for each convolution; with channels last, cuDNN still converts for a few, such as the first


def channels_last(scope: Scope) -> Edit:
    return Edit(EditOrder.LAYOUT, "channels_last", lambda table: with_channels_last(scope, table), fitted.LAYOUT_RANGE)


def signs_of_channels_first(scope: Scope, launches: pl.DataFrame) -> pl.Series:
    """The kernels that run only on images with their channels first. None if they are too few to show the layout."""
    kernels, on_images = launches["kernel"], _is_on_images(scope, launches)
    converts = has_trait("changes_layout", kernels)
    signs = (
        converts | has_trait("is_plain_depthwise", kernels) | has_trait("is_channels_first_norm", kernels)
    ) & on_images
    convolutions = int(((launches["class"] == "convolution") & on_images & ~converts).sum())
    return signs & (0 < _FEWEST_SIGNS * convolutions <= signs.sum())


def _is_on_images(scope: Scope, launches: pl.DataFrame) -> pl.Series:
    """A 1-D convolution has no such layout. It shows as three dimensions, or as four with a height of 1."""

    def is_image(inputs_id: int | None) -> tuple[bool]:
        shape = Inputs.at(scope.linked.inputs, inputs_id).shape(0)
        return (not shape or (len(shape) > 3 and shape[2] > 1),)

    return _IS_IMAGE.for_rows(launches.select("inputs_id"), is_image)["is_image"]


def with_channels_last(scope: Scope, table: pl.DataFrame, is_compiled: bool = False) -> pl.DataFrame:
    calls, hardware = call_names(scope, table), utilization(scope).hardware
    signs = signs_of_channels_first(scope, table) & (table["launches"] > 0)
    if not signs.any():
        return table
    kernels, is_convolution = table["kernel"], CLASS_OF == "convolution"
    is_half = table.filter(is_convolution)["precision"].is_in(["bf16", "fp16"]).any()
    converts, is_depthwise, is_norm = (
        signs & has_trait(trait, kernels)
        for trait in ("changes_layout", "is_plain_depthwise", "is_channels_first_norm")
    )
    # cuDNN takes depthwise convolutions over, and computes them without the tensor cores.
    depthwise = library_ns("depthwise", computing_ns(hardware, pl.lit("fp32")), streaming_ns(hardware))
    depthwise = depthwise.fill_null(NS * fitted.DEPTHWISE_CHANNELS_LAST).clip(None, NS)
    forward, backward = fitted.BATCH_NORM_CHANNELS_LAST
    norm = with_work_times(pl.when(pl.col("phase") == "backward").then(backward).otherwise(forward))
    others = is_convolution & pl.lit(_is_on_images(scope, table) & ~signs)
    table = changed(table, others, ns=with_work_times(fitted.CONVOLUTION_CHANNELS_LAST))
    # In fp32 its kernels for these are faster for some shapes and far slower for others, so they are left as they are.
    table = changed(table, is_depthwise & is_half, ns=depthwise)
    table = changed(table, is_norm & is_half, ns=norm)
    table = changed(table, converts, ns=0, launches=0)
    table = changed(table, signs, kernel=pl.lit(None))  # so that a compiler finds nothing left to convert
    # These copy their input to the other layout, and their result is copied back.
    converting = table.filter(has_trait("needs_channels_first", calls) & (not is_compiled), CLASS_OF == "normalisation")
    return with_copies(table, converting.with_columns(ns=NS * fitted.GROUP_NORM_COPIES, host_ns=0.0))
