"""How many threads the command gives polars."""

import os
import subprocess
import sys

import pytest

from analyze.cli.tuning import most_threads
from analyze.read.processes import cores

COUNT_CORES = """
import os, sys
from analyze.cli.tuning import tune_libraries
tune_libraries(sys.argv[1:])
print(len(os.sched_getaffinity(0)))
"""


def test_only_input_that_is_known_to_be_small_gets_one_thread(tmp_path):
    plain, packed = tmp_path / "trace.json", tmp_path / "trace.json.gz"
    for path in (plain, packed):
        path.write_bytes(bytes(4 << 20))
    assert most_threads(["sql", str(plain), "SELECT " + "x" * 5000]) == 1
    for arguments in ([packed], [plain] * 10, ["ranks", tmp_path], ["-"]):
        assert most_threads(list(map(str, arguments))) > 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or cores() < 2, reason="needs cores to choose from")
def test_only_a_small_trace_stays_on_one_core(tmp_path):
    def cores_for(path, **variables):
        env = {name: value for name, value in os.environ.items() if name != "POLARS_MAX_THREADS"} | variables
        return int(subprocess.check_output([sys.executable, "-c", COUNT_CORES, path], env=env))

    (small := tmp_path / "small.json").write_text("{}")
    assert cores_for(small) == 1
    assert cores_for(small, POLARS_MAX_THREADS="4") == cores_for(tmp_path) == cores()
