"""The routine behind every figure, and the files that keep its runs."""

import json
from pathlib import Path

import pytest

from bench import figures, result_files
from bench.compare import OURS, Figure, WrongResult, all_equal, compare
from bench.result_files import Invocation, current_figures


def scripted(name, values, log):
    values = iter(values)

    def side():
        log.append(name)
        return {"s": next(values)}, "right"

    return side


def test_sides_alternate_and_every_run_but_the_warm_up_is_kept():
    log = []
    sides = {OURS: scripted("a", [99, 1, 6, 2], log), "peer": scripted("b", [99, 2, 3, 8], log)}
    figure = compare(sides, check=all_equal, runs=3).figure("work", "s", peer="peer", at_most=1)
    assert "".join(log) == "abbaabba"
    assert (figure.runs, figure.peer_runs) == ([1, 6, 2], [2, 3, 8])
    assert str(figure) == "work, against peer: 0.5x (0.25 to 2): 2 vs 3 s; target ≤ 1: inconclusive"


@pytest.mark.parametrize("wrong_round", [0, 1, 2])
def test_a_wrong_result_in_any_round_gives_no_figure(wrong_round):
    results = ("wrong" if turn == wrong_round else "right" for turn in range(3))
    sides = {OURS: lambda: ({"s": 1}, next(results)), "peer": lambda: ({"s": 1}, "right")}
    with pytest.raises(WrongResult, match=f"round {wrong_round} .*wrong"):
        compare(sides, check=all_equal, runs=2)


def test_a_check_that_gives_no_answer_fails():
    with pytest.raises(WrongResult):
        compare({OURS: lambda: ({"s": 1}, "right")}, check=lambda _: None, runs=1)


@pytest.mark.parametrize("results", [{"a": [], "b": []}, {"a": None, "b": None}, {"a": [1]}])
def test_nothing_to_compare_is_not_equal(results):
    assert not all_equal(results)


@pytest.mark.parametrize(
    ("runs", "target", "verdict"),
    [
        ([0.9, 1.1], {"at_least": 0.9}, "met"),
        ([0.95, 0.902, 0.85], {"at_least": 0.9}, "inconclusive"),
        ([0.7, 0.89], {"at_least": 0.9}, "missed"),
        ([9, 15], {"at_most": 15}, "met"),
        ([9, 9, 16], {"at_most": 15}, "inconclusive"),
        ([0.1], {"at_most": 0}, "missed"),
        ([1, 2], {}, ""),
    ],
)
def test_a_target_is_met_or_missed_only_by_every_run(runs, target, verdict):
    assert Figure("work", "µs", runs, **target).verdict == verdict


def invoke(folder, rate):
    invocation = Invocation(folder, Path("bench/a/test_b.py"), "How.", "A CPU", {"torch": "2"})
    invocation.add(Figure("work", "MiB/s", [rate], "peer", [1.0], at_least=0.9))
    return json.loads(invocation.path.read_text())


def test_running_again_cannot_turn_a_miss_into_a_pass(tmp_path):
    invoke(tmp_path, 0.5)
    result = invoke(tmp_path, 1.5)
    (figure,) = current_figures(result)
    assert (figure.runs, figure.verdict) == ([0.5, 1.5], "inconclusive")
    row = "|work|peer|1x (0.5 to 1.5): 1 vs 1 MiB/s|2|≥ 0.9: inconclusive|\n"
    assert figures.on_one_machine(result).endswith(row)


def test_runs_of_other_code_stay_in_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(result_files, "ROOT", tmp_path)
    invoke(tmp_path, 0.5)
    (tmp_path / "rdma").mkdir()
    (tmp_path / "rdma" / "faster.py").write_text("pass")
    result = invoke(tmp_path, 1.5)
    assert [each["figures"][0]["runs"] for each in result["invocations"]] == [[0.5], [1.5]]
    assert current_figures(result)[0].runs == [1.5]
    assert "|1.5x: 1.5 vs 1 MiB/s|1|" in figures.on_one_machine(result)
