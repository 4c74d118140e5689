import polars as pl
import pytest
from matplotlib.figure import Figure

import analyze
from tests.builders import SAMPLES

LOOP, GROUPED = (SAMPLES / f"moe_{kind}.pt.trace.json.gz" for kind in ("loop", "grouped"))


def test_the_public_surface():
    assert dir(analyze) == ["AnalyzeError", "Result", "diff", "history", "load", "ranks", "scaling"]
    public = {name for name in vars(analyze.Result) if not name.startswith("_")}
    assert public == {"summary", "warnings", "tables", "plots", "table", "plot", "sql", "save", "whatif"}


def test_tables_plots_and_sql():
    result = analyze.load(LOOP)
    forward = result.table("layer_profile").filter(category="experts", phase="forward")
    assert forward["gemm_launches_per_layer"].to_list() == [2 * 16]  # two GEMMs for each of its experts
    assert all(isinstance(result.table(name), pl.DataFrame) for name in result.tables)
    assert isinstance(result.plot(result.plots[0]), Figure)
    assert result.sql("SELECT COUNT(*) AS n FROM layers WHERE layer IS NOT NULL").item() == 2
    with pytest.raises(analyze.AnalyzeError, match="Did you mean 'ops'"):
        result.table("opps")


def test_diff_takes_results_and_paths_but_not_other_diffs():
    change = analyze.diff(analyze.load(LOOP), GROUPED)
    assert dict(change.table("findings").select("code", "status").rows())["expert_loop"] == "went"
    with pytest.raises(analyze.AnalyzeError, match="not the result for one trace"):
        analyze.diff(change, GROUPED)
