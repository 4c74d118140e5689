"""TOML on every supported Python."""

from tomli import loads

__all__ = ["loads"]
