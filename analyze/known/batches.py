"""The entries of names/batches.toml."""

from analyze.names.patterns import data_file, first_label


def batch_roles(names: list[str]) -> list[str | None]:
    """For each of these names of ops, how its arguments show the batch."""
    return first_label(data_file("batches")["role"], names)
