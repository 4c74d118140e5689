"""Bytes to typed tables. Only this package knows the profiler's JSON keys."""
