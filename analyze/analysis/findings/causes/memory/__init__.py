"""Causes that take memory. They are imported only for a trace that shows some."""
