"""Predicted beside measured, for the actions of `whatif --apply`: `record` runs on a GPU, and `score` anywhere."""
