"""Declining to count layers."""


class UnsureError(Exception):
    """There may be layers, but any count would be a guess. The message says why, for the user."""
