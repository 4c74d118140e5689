"""Describing a table's rows, once for each distinct one."""

import polars as pl

from analyze.model.layout import Layout

SUM = Layout(total=(pl.Int64, "of a row's numbers"))


def test_each_distinct_row_is_described_once_and_every_row_gets_its_own():
    seen = []

    def total(left, right):
        seen.append((left, right))
        return [None if left is None else left + right]

    table = pl.DataFrame({"left": [5, None, 5, 1, None, 5], "right": [2, 2, 2, 2, 2, 3]})
    assert SUM.for_rows(table, total)["total"].to_list() == [7, None, 7, 3, None, 8]
    assert seen == [(5, 2), (None, 2), (1, 2), (5, 3)]
    assert SUM.for_rows(table.clear(), total).schema == SUM.schema


def test_only_the_keys_are_compared():
    table = pl.DataFrame({"id": [1, 2, 1], "size": [10, 20, 30]})
    assert SUM.for_rows(table, lambda key, size: [key + size], "id")["total"].to_list() == [11, 22, 11]
