"""Tie each GPU event to its launch, op, module, layer, phase, step and class."""
