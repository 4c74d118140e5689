"""Shorten the paths in a text to what names a file in its project or package.

People forward reports, and the folders above a project hold their names. A trace does not say where a project begins,
so a path keeps what is below the outermost folder in which the trace shows a file or several folders.
"""

import re
from collections.abc import Iterable

HOME = "~"
_PROJECT_DEPTH = 3  # as in /scratch/NAME/project; the folders above can be a site's or a user's
_LONGEST_PATH = 64  # segments; those further out are dropped unseen

_LETTERS = r"""[^\s/\\:;,=|"<>()\[\]{}]"""
_WORD = rf"{_LETTERS}+"
_ENDINGS = (
    r"\.(?:py[cix]?|ipynb|cc?|cpp|cuh?|hp{0,2}|so|dll|jsonl?|ya?ml|toml|txt|log|pth?|ckpt|bin|safetensors|np[yz]|pkl"
    r"|parquet|arrow|csv|h5|tar|gz|zip|jpe?g|png|wav|mp4)"
)
# A folder's name can have spaces, as in "Program Files (x86)", but a file's name ends the path.
_FOLDER = rf"(?!{_LETTERS}*{_ENDINGS}\s){_WORD}(?: (?:{_WORD}|\({_WORD}\))){{0,3}}|{_WORD}(?=[/\\])"
_STARTS = (
    r"(?<![\w.~/\\<*)\]}-])(?:file:/+|[A-Za-z]:[/\\]+|\\\\+|~\w*/|(?:\.\.[/\\]+)+|/(?!/))",
    r"/(?=(?:home|Users)/)",
    r"(?<![\w./\\-])(?=(?:home|Users)/[^/\s]+/|torchinductor_[^/\\\s]+[/\\])",  # torch cuts sys.path off a frame's file
)
_PATH = (  # compiled when it is needed, which takes a millisecond
    rf"(?P<start>{'|'.join(_STARTS)})"
    rf"(?P<rest>(?:(?:{_FOLDER})[/\\]+)*(?:(?<=\\Users\\){_WORD}(?: {_WORD})?|{_WORD})?)"
)
_FRAME = re.compile(r"(?s)(?P<file>(?:/|\\\\|[A-Za-z]:[/\\]).*?)(?P<place>\(\d+\): .*)")  # whatever its folders' names
_SEPARATORS = re.compile(r"[/\\]+")
_FILE = re.compile(rf"{_ENDINGS}[.'`]*$")
# Names of graph nodes and of routes look like paths too, so one without a file's ending must begin as paths do.
_MOUNT = re.compile(
    r"root|tmp|var|private|usr|opt|srv|mnt|media|Volumes|net|afs|nfs\w*|fsx\w*|lustre\w*|gpfs\w*|scratch\w*|data\w*"
    r"|work\w*|projects?"
)
_HOMES = re.compile(r"homes?\d*|[Uu]sers?|u|Documents and Settings")
_PACKAGES = re.compile(r"(?:site|dist)-packages|python\d\.\d+t?")
_INDUCTOR = re.compile(r"torchinductor_(.+)")

Segments = tuple[str, ...]


class _Folder:
    def __init__(self) -> None:
        self.inside: dict[str, _Folder] = {}
        self.holds_file = False


class ShortPaths:
    """Learns from all the texts of a trace where its projects begin."""

    def __init__(self, texts: Iterable[str]) -> None:
        paths = {segments for text in texts for _, _, segments in _paths_in(text)}
        self._users = {user for segments in paths for user in _users_in(segments)}
        self._top = _Folder()
        for segments in paths:
            folder = self._top
            for name in segments[:-1]:
                folder = folder.inside.setdefault(name, _Folder())
            folder.holds_file |= bool(_FILE.search(segments[-1]))

    def shortened(self, text: str) -> str:
        """One of the texts that it learnt from."""
        pieces, done = [], 0
        for start, end, segments in _paths_in(text):
            pieces += [text[done:start], "/".join(self._kept(segments))]
            done = end
        return "".join([*pieces, text[done:]])

    def _kept(self, segments: Segments) -> Segments:
        for depth, name in reversed(list(enumerate(segments, 1))):
            if _INDUCTOR.fullmatch(name):
                return ("torchinductor", *segments[depth:])
            if _PACKAGES.fullmatch(name) and depth < len(segments):
                return segments[depth:]
        home = max((depth for depth, name in enumerate(segments, 1) if name in self._users), default=0)
        if home == len(segments) or (len(segments) < _PROJECT_DEPTH and not _FILE.search(segments[-1])):
            return (HOME,)
        folder = self._top
        for depth, name in enumerate(segments[:-1], 1):
            folder = folder.inside[name]
            if depth >= max(home + 1, _PROJECT_DEPTH) and (folder.holds_file or len(folder.inside) > 1):
                return segments[depth:]
        return segments[-1:]


def with_short_paths(text: str) -> str:
    """For a text that stands alone."""
    return ShortPaths([text]).shortened(text)


def is_home(folder: Segments) -> bool:
    return len(folder) > 1 and bool(_HOMES.fullmatch(folder[-2]))


def _paths_in(text: str, offset: int = 0) -> list[tuple[int, int, Segments]]:
    """The start, end and segments of each."""
    paths: list[tuple[int, int, Segments]] = []
    if not _SEPARATORS.search(text):
        return paths
    if (frame := _FRAME.fullmatch(text)) and (segments := _segments(frame["file"])):
        paths.append((0, offset := frame.end("file"), segments))
    for found in re.compile(_PATH).finditer(text, offset):
        if (segments := _segments(found["rest"])) and _is_on_disk(found["start"], segments):
            paths.append((*found.span(), segments))
    return paths


def _segments(path: str) -> Segments:
    return tuple(filter(None, _SEPARATORS.split(path)))[-_LONGEST_PATH:]


def _is_on_disk(start: str, segments: Segments) -> bool:
    if len(segments) == 1:
        return start.startswith("~") or bool(_INDUCTOR.fullmatch(segments[0]))
    return start != "/" or bool(_FILE.search(segments[-1]) or _MOUNT.fullmatch(segments[0]) or _users_in(segments))


def _users_in(segments: Segments) -> list[str]:
    in_homes = [segments[depth] for depth in range(1, len(segments)) if _HOMES.fullmatch(segments[depth - 1])]
    # Below a home, a folder called `users` is the project's own.
    first = next((name for name in in_homes if not _HOMES.fullmatch(name)), None)
    in_caches = [found[1] for name in segments if (found := _INDUCTOR.fullmatch(name))]
    return [name for name in (first, *in_caches) if name and not _FILE.search(name)]
