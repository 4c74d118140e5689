"""`ranks` names the fullest rank, and those that ran out of memory."""

import subprocess
import sys

import pytest

import analyze
from tests.builders import by
from tests.compare.holding import MIB, failure, holding, only_failure
from tests.compare.jobs import MadeJob
from tests.render.made import on_terminal, report_of


def ranks(folder, *traces):
    for rank, trace in enumerate(traces):
        trace.header["distributedInfo"] = {"rank": rank, "world_size": len(traces)}
        trace.write(folder / f"rank{rank}.json")
    return analyze.ranks(folder, jobs=1)


def with_peaks(*peaks):
    """Traces with no memory events, whose peaks `capture` noted."""
    job = MadeJob(len(peaks)).data_parallel(*3 * [[1000] * len(peaks)])
    for trace, peak in zip(job.traces, peaks, strict=True):
        trace.header["kinetoscope"] = {"format": 1, "peak_allocated_bytes": peak and peak * MIB}
    return job.traces


def test_the_fullest_rank_is_named_with_the_kind_that_it_holds_more_of(tmp_path):
    result = ranks(tmp_path, holding(), holding(activations=300), holding())
    assert by(result, "ranks", "rank", "peak_allocated_bytes") == {0: 510 * MIB, 1: 710 * MIB, 2: 510 * MIB}
    assert (result.summary["fullest_rank"], result.summary["peak_allocated_bytes"]) == (1, 710 * MIB)
    assert result.summary["verdict"].endswith(
        "Rank 1 is the fullest: it peaks at 710 MiB, 39.2% above the others' median, "
        "most of all through activations (+200 MiB)."
    )


def test_ranks_that_hardly_differ_get_no_words(tmp_path):
    result = ranks(tmp_path, *with_peaks(500, 520, 520))
    assert result.summary["fullest_rank"] == 1 and "fullest" not in result.summary["verdict"]
    assert "Peak memory 520 MiB on rank 1; the lowest is 500 MiB" in on_terminal(report_of(result))


def test_most_ranks_can_be_as_full_as_the_fullest(tmp_path):
    verdict = ranks(tmp_path, *with_peaks(600, 600, 600, 400)).summary["verdict"]
    assert verdict.endswith("Rank 0 is the fullest: it peaks at 600 MiB, 50.0% above the median of those with less.")


def test_an_unknown_peak_is_not_a_low_one(tmp_path):
    result = ranks(tmp_path, *with_peaks(None, 500))
    assert by(result, "ranks", "rank", "peak_allocated_bytes")[0] is None and "fullest" not in result.summary["verdict"]
    assert "Peak memory 500 MiB on rank 1; known for 1 of 2 ranks" in on_terminal(report_of(result))
    unknown = ranks(tmp_path, *with_peaks(None, None)).summary
    assert (unknown["fullest_rank"], unknown["peak_allocated_bytes"]) == (None, None)


@pytest.mark.parametrize(
    ("died", "words"),
    [
        (only_failure, "in step 0, asking for 500 MiB with 1.86 GiB in use."),
        (lambda: holding(out_of_memory=failure(40)), "in step 40, asking for 500 MiB with 1.86 GiB in use."),
        (lambda: holding(failing=1500), "in step 2, asking for 1.46 GiB with 900 MiB in use."),
    ],
)
def test_a_rank_that_ran_out_leads_the_verdict(tmp_path, died, words):
    result = ranks(tmp_path, holding(), died(), holding())
    verdict = result.summary["verdict"]
    assert verdict.startswith(f"Rank 1 ran out of memory {words}") and verdict.count("ran out of memory") == 1
    assert by(result, "ranks", "rank", "ran_out_of_memory") == {0: False, 1: True, 2: False}
    assert result.summary["fullest_rank"] == 1


def test_a_job_whose_ranks_all_ran_out_in_step_0(tmp_path):
    result = ranks(tmp_path, only_failure(activations=700), only_failure())
    assert result.summary["verdict"].startswith("Ranks 0, 1 ran out of memory. Rank 0 did so in step 0, asking")
    assert by(result, "ranks", "rank", "peak_allocated_bytes") == {0: 1500 * MIB, 1: 1900 * MIB}
    assert result.summary["fullest_rank"] == 1
    for suffix in ("html", "xlsx", "md"):
        result.save(report := tmp_path / f"report.{suffix}")
        assert report.stat().st_size


@pytest.mark.slow
def test_traces_without_memory_events_do_not_load_their_analysis(tmp_path):
    ranks(tmp_path, *with_peaks(500, 600))
    script = """
import sys, analyze
folder = sys.argv[1]
one = analyze.load(folder + "/rank0.json", cache=False)
for result in (analyze.ranks(folder, jobs=1), one, analyze.diff(one, folder + "/rank1.json")):
    result._repr_markdown_()
print("analyze.analysis.memory.tables" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split() == ["False"]
