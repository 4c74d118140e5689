"""The report as one HTML file that needs no network."""

import gzip
from base64 import b64encode
from hashlib import sha256
from html import escape
from pathlib import Path
from string import Template

import msgspec

from analyze.render.cells import visible
from analyze.render.html.overview import overview
from analyze.render.html.payload import Limits, payload
from analyze.report.model import Report

MOST_BYTES = 4_800_000  # small enough to mail
_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = (
    *("dom", "theme", "extent", "axes", "areas", "charts", "timeline", "gestures", "timeline_card"),
    *("tree", "flame", "tables", "print", "main"),
)


def page(report: Report) -> bytes:
    style, script = _asset("page.css"), "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    # Only this script and this style may run, and nothing may be fetched, whatever a name in the trace says.
    policy = (
        f"default-src 'none'; script-src '{_digest(script)}'; style-src '{_digest(style)}'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
    parts = {"title": escape(visible(report.title)), "overview": overview(report)}
    template, limits = Template(_asset("page.html")), Limits()
    while True:
        data = b64encode(gzip.compress(msgspec.json.encode(payload(report, limits)), 6, mtime=0)).decode()
        content = template.substitute(parts, policy=policy, style=style, script=script, data=data).encode()
        if len(content) <= MOST_BYTES or limits == limits.halved():
            return content
        limits = limits.halved()


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"sha256-{b64encode(sha256(text.encode()).digest()).decode()}"
