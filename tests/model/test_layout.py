"""Describing a table's rows, once for each distinct one, and keeping tables small."""

import polars as pl
from polars.testing import assert_frame_equal

from analyze.model.layout import Layout, compact, in_order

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


def test_compacting_keeps_every_value_and_type():
    schema = {"none": pl.Enum(["a"]), "some": pl.Int64, "text": pl.String}
    table = pl.DataFrame({"none": [None, None], "some": [None, 1], "text": [None, None]}, schema)
    for rows in (table, table.clear(), table.select("none"), table.select("none").clear(), table.select("some")):
        assert_frame_equal(compact(rows), rows)


def test_rows_are_put_in_order_and_equals_keep_theirs():
    table = pl.DataFrame({"first": [2, 1, None, 1, 1], "second": [0, 5, 9, 3, 5], "place": [0, 1, 2, 3, 4]})
    ordered = in_order(table, "first", "second")
    assert ordered["place"].to_list() == [2, 3, 1, 4, 0]
    assert in_order(ordered, "first", "second") is ordered
