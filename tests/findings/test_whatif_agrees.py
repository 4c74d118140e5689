"""`whatif --fix` knows every fault that `findings` lists, also one whose fix leaves the step as it is."""

import pytest

from tests.builders import TraceBuilder, by
from tests.findings import test_group_rules, test_rules
from tests.serving import test_advice
from tests.serving.server import Server, vllm

DENIAL = "does not have"


def stall_in_a_mixed_iteration():
    server = Server()
    server.decode(8)
    server.iteration(vllm(1, 2048, 8), 2056, 9, gemm_us=4000)
    server.decode(9)
    return server


def planted(plant):
    if plant in test_advice.PLANTED:
        return plant(False)
    plant(trace := TraceBuilder())
    return trace


@pytest.mark.parametrize(
    "plant", [*test_rules.PLANTED, *test_group_rules.SAVINGS, *test_advice.PLANTED], ids=lambda plant: plant.__name__
)
def test_no_listed_fault_is_denied(tmp_path, plant):
    result = planted(plant).load(tmp_path)
    titles = by(result, "findings", "code", "title")
    effects = by(result.whatif(fix=list(titles)), "changes", "what", "effect")
    assert plant.__name__ in titles
    assert all(title in effects[f"--fix {code}"] for code, title in titles.items())


def test_a_fix_for_latency_alone_leaves_the_step_and_says_why(tmp_path):
    result = stall_in_a_mixed_iteration().load(tmp_path)
    assert "prefill_stall" in result.table("findings")["code"]
    after = result.whatif(fix=["prefill_stall", "dataloader"])
    effects = by(after, "changes", "what", "effect")
    assert "Prefills stall" in effects["--fix prefill_stall"] and DENIAL not in effects["--fix prefill_stall"]
    assert DENIAL in effects["--fix dataloader"]
    assert (after.summary["change"], after.summary["estimate"]) == (0, "estimate")
