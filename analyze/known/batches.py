"""The entries of names/batches.toml."""

from analyze.names.patterns import data_file, first_label


def batch_roles(names: list[str]) -> list[str | None]:
    """For each of these names of ops, how its arguments show the batch."""
    entries = data_file("batches")
    roles = {name: role for role, listed in entries["names"].items() for name in listed}
    return [roles.get(name, role) for name, role in zip(names, first_label(entries["patterns"], names), strict=True)]
