"""The colours of every picture, from Paul Tol's and Okabe and Ito's schemes for colour-blind readers."""

from analyze.model.vocabulary import FOR_THE_HOST, IDLE_PREFIX

INK = "#1C2330"
MUTED = "#586174"
RULE = "#E1E5EC"
REST = "#BBBBBB"  # whatever is lumped together, or belongs to nothing
BUSY = "#4477AA"
IDLE = "#EE7733"
WORSE = "#CC3311"
BETTER = "#0077BB"
TOTAL = "#586174"

CLASS = {
    "gemm": "#332288",
    "attention": "#CC6677",
    "convolution": "#117733",
    "communication": "#882255",
    "normalisation": "#44AA99",
    "elementwise": "#88CCEE",
    "reduction": "#999933",
    "indexing": "#DDCC77",
    "optimizer": "#AA4499",
    "memory": "#555555",
    "other": REST,
}
PART = {
    **{part: CLASS[part] for part in ("attention", "convolution", "normalisation", "communication", "optimizer")},
    "dense": CLASS["gemm"],
    "experts": "#6655BB",
    "routing": CLASS["indexing"],
    "rotary_cache": "#EE99AA",
    "quantisation": "#66AA55",
    "activation": "#5599CC",
    "elementwise": CLASS["elementwise"],
    "sampling": CLASS["reduction"],
    "copies": CLASS["memory"],
}
ITERATION = {"prefill": "#D55E00", "mixed": "#E69F00", "decode": "#0072B2", "denoise": "#009E73"}
# Phases, and what else the host can be doing.
ACTIVITY = {
    "forward": "#6699CC",
    "backward": "#004488",
    "recompute": "#EECC66",
    "optimizer": CLASS["optimizer"],
    "data": "#997700",
    "dataloader": "#997700",
    "blocked": "#EE99AA",
    "other": REST,
}
# Kinds of memory. What lasts is cool, and what a step makes is warm.
MEMORY = {
    "parameters": "#0072B2",
    "optimizer_state": "#56B4E9",
    "gradients": "#009E73",
    "activations": "#E69F00",
    "temporaries": "#CC79A7",
    "other": REST,
}
STALL = WORSE  # the host on the critical path for a reason that has no colour elsewhere
_ON_HOST = ACTIVITY | {"sync": ACTIVITY["blocked"], "communication": CLASS["communication"]}
# Module categories are the user's own words, so they take these in turn.
CATEGORIES = ("#0072B2", "#E69F00", "#009E73", "#56B4E9", "#F0E442", "#D55E00", "#CC79A7")
HEAT = ("#FFFFE5", "#FEE391", "#FB9A29", "#CC4C02", "#662506")
_DARK = 135  # of 255: about halfway between the ink and white


def of_class(name: str | None) -> str:
    return CLASS.get(name or "", REST)


def of_activity(name: str) -> str:
    """Of a diff or a straggler."""
    return IDLE if name.startswith((IDLE_PREFIX, FOR_THE_HOST)) else of_class(name)


def of_path(side: str, activity: str | None) -> str:
    """An activity on the critical path has the colour of that work in its own lane, and waiting that of idle time."""
    if side == "gpu":
        return of_class(activity)
    return _ON_HOST.get(activity or "other", STALL) if side == "host" else IDLE


def paler(colour: str) -> str:
    """Two fifths of the way to white."""
    return "#" + bytes(channel + (255 - channel) * 2 // 5 for channel in bytes.fromhex(colour[1:7])).hex().upper()


def of_categories(names: list[str]) -> dict[str, str]:
    """Colours for as many of the first names as can be distinguished. One that is also a class keeps that colour."""
    spare = iter(CATEGORIES)
    return {name: CLASS.get(name) or next(spare) for name in names[: len(CATEGORIES)]}


def text_on(colour: str) -> str:
    """White or ink, whichever reads better on `colour`."""
    red, green, blue = bytes.fromhex(colour[1:7])
    brightness = 0.299 * red + 0.587 * green + 0.114 * blue  # luma, as in ITU-R BT.601
    return "#FFFFFF" if brightness < _DARK else INK
