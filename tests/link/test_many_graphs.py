"""Matching graphs takes work in proportion to their number, however they differ."""

import pytest

from analyze.link.graphs import fits
from tests.builders import TraceBuilder, codes
from tests.link.graph_traces import (
    GEMM,
    Launch,
    captured,
    eager,
    flops,
    model,
    packed,
    pieces,
    replay,
    replayed,
)

FEW, MANY = 20, 80
PRODUCT = Launch("aten::mm", [[16, 64], [64, 64]], GEMM)
PRODUCT_FLOPS = 2 * 16 * 64 * 64


def by_kernel(index):
    return [PRODUCT, Launch("aten::add", [[16, 64]], f"elementwise_kernel<f{index}>")] * 3, 3 * PRODUCT_FLOPS


def by_generated_kernel(index):
    name = f"triton_poi_fused_add_{index}"
    return [PRODUCT, Launch(name, [[16, 64]], name)] * 3, 3 * PRODUCT_FLOPS


def by_order(index):
    names = [f"triton_poi_fused_add_{bit}" for bit in f"{index:07b}"]
    return [PRODUCT, *(Launch(name, [[16, 64]], name) for name in names), PRODUCT], 2 * PRODUCT_FLOPS


def by_batch_size(index):
    return model(101 + index), flops(101 + index)


def in_one_file(make):
    return lambda graphs, folder: make(graphs).write(folder / "other.json")


def in_a_file_each(make):
    def write(graphs, folder):
        (folder / "others").mkdir()
        for index, graph in enumerate(graphs):
            make(graph).write(folder / "others" / f"{index}.json")
        return folder / "others"

    return write


REFERENCES = {
    "cuda capture": in_one_file(lambda graphs: captured(*graphs)),
    "rocm capture": in_one_file(lambda graphs: captured(*graphs, rocm=True)),
    "eager run": in_one_file(lambda graphs: eager([launch for graph in graphs for launch in graph])),
}
each_reference = pytest.mark.parametrize("reference", REFERENCES.values(), ids=REFERENCES)


@pytest.fixture
def tries(monkeypatch):
    """An entry for each place that was checked in full."""
    made = []
    monkeypatch.setattr(fits.FitFinder, "_checked", _counting(fits.FitFinder._checked, made))
    return made


def _counting(function, calls):
    def counted(*args):
        calls.append(None)
        return function(*args)

    return counted


@each_reference
@pytest.mark.parametrize("graph", [by_kernel, by_generated_kernel, by_order, by_batch_size])
def test_four_times_the_graphs_take_about_four_times_the_tries(tmp_path, tries, reference, graph):
    counts = []
    for count in (FEW, MANY):
        graphs, each_flops = zip(*map(graph, range(count)), strict=True)
        result = replayed(*graphs).load(tmp_path, graphs=reference(graphs, tmp_path))
        assert (result.summary["gemm_flops"], codes(result)) == (sum(each_flops), [])
        counts.append(len(tries))
        tries.clear()
    assert 0 < counts[1] <= 6 * counts[0]  # each with each would be 16 times


@each_reference
def test_graphs_that_fit_nowhere_are_not_tried_everywhere(tmp_path, tries, reference):
    other = reference([model(1001 + index) for index in range(MANY)], tmp_path)
    result = replayed(*(model(101 + index) for index in range(MANY))).load(tmp_path, graphs=other)
    assert result.summary["graph_matched_share"] == 0 and len(tries) <= 4 * MANY


@each_reference
def test_every_layers_piece_is_found_among_many_batch_sizes(tmp_path, reference):
    other = reference([piece for rows in range(101, 113) for piece in pieces(rows, 12)], tmp_path)
    result = replayed(*pieces(107, 12)).load(tmp_path, graphs=other)
    assert result.summary["gemm_flops"] == flops(107, 12)
    assert result.table("launches").filter(kernel=GEMM)["layer"].to_list() == sorted([*range(12)] * 2)


@pytest.mark.parametrize("make", [captured, eager])
def test_a_folder_with_a_file_for_each_graph(tmp_path, tries, make):
    graphs, each_flops = zip(*map(by_batch_size, range(FEW)), strict=True)
    result = replayed(*graphs).load(tmp_path, graphs=in_a_file_each(make)(graphs, tmp_path))
    assert result.summary["gemm_flops"] == sum(each_flops) and len(tries) <= 5 * FEW


def test_a_capture_in_the_header_is_tried_for_its_own_graph_alone(tmp_path, tries):
    graphs, each_flops = zip(*map(by_batch_size, range(FEW)), strict=True)
    kept = {str(number): packed(captured(graph)) for number, graph in enumerate(graphs)}
    trace = TraceBuilder(kinetoscope={"format": 1, "graph_captures": kept})
    for number, graph in enumerate(graphs):
        with trace.inside(f"graph/{number}"):
            replay(trace, graph)
    assert (trace.load(tmp_path).summary["gemm_flops"], len(tries)) == (sum(each_flops), FEW)
