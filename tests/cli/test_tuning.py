"""How many threads the command gives polars."""

from analyze.cli.tuning import most_threads


def test_only_input_that_is_known_to_be_small_gets_one_thread(tmp_path):
    plain, packed = tmp_path / "trace.json", tmp_path / "trace.json.gz"
    for path in (plain, packed):
        path.write_bytes(bytes(4 << 20))
    assert most_threads(["sql", str(plain), "SELECT " + "x" * 5000]) == 1
    for arguments in ([packed], [plain] * 10, ["ranks", tmp_path], ["-"]):
        assert most_threads(list(map(str, arguments))) > 1
