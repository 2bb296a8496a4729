"""Alternatives to the rules: what passes offer, what is predicted, and what a search finds. Times are made up."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from support import Compiled, relative_error
from torch import nn
from tuning_harness import MACHINE, command, stored

import tilewright
from tilewright.autotune.decision_search import Candidate, DecisionSearch
from tilewright.autotune.trial import Rejected, State
from tilewright.capture.aot import trace
from tilewright.costmodel.records import DECISIONS, read_records
from tilewright.cpu.engine import CpuEngine
from tilewright.ir.index import hint
from tilewright.ir.program import Call
from tilewright.ir.verifier import verify
from tilewright.measure.graphs import GraphWorkload
from tilewright.passes.alternatives import WAYS, Site, as_numbers, from_numbers
from tilewright.passes.analysis.work import reductions_in
from tilewright.passes.debug import OverrideError, overrides
from tilewright.passes.pipeline import PassInput
from tilewright.report import explain
from tilewright.tuning import variants
from tilewright.tuning.openings import openings
from tilewright.tuning.variants import Variant


class Layers(nn.Module):
    """The rules fuse each product into the norm after it. The scans keep the layers apart."""

    def __init__(self, count=1):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(96, 96) for _ in range(count))

    def forward(self, x):
        for layer in self.layers:
            x = F.layer_norm(layer(x), (96,))
            x = x.cumsum(0) * x.cumsum(1) / 96
        return x


def rules_for(model, *inputs):
    found = []

    def keep(graph):
        program = graph.lower(strict=True).program
        frozen = frozenset(program.inputs[position] for position in graph.static_inputs)
        found.append(Variant(PassInput(program, MACHINE, frozen, allows_aten=True), {}))
        return graph.run_in_eager

    with torch.no_grad():
        torch.compile(model, backend=lambda *graph: trace(*graph, keep).run)(*inputs)
    return found[0]


def compiled_right(model, x, **options):
    torch._dynamo.reset()
    compiled = Compiled(model, **{"strict": False, "library": True, "freeze": True} | options)
    assert relative_error(compiled(x), copy.deepcopy(model).double()(x.double())) < 2e-6
    return compiled


def ways_of(compiled):
    return [way for plan, _ in compiled.graphs for decision in plan.decisions for way in decision.ways]


def test_every_way_that_is_offered_gives_eagers_answer():
    model = nn.Sequential(nn.Conv2d(8, 40, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(40, 8, 1))
    model.insert(0, nn.Conv2d(8, 8, 3, groups=2))
    x = torch.randn(1, 8, 11, 16)
    offers = rules_for(model, x).state.chooser.offers
    kinds = [kind for kind in WAYS if kind != "arithmetic"]  # it rounds, and the tests of formats cover it
    assert {site.kind for site in offers} == set(kinds)
    for kind in kinds:
        site = next(site for site in offers if site.kind == kind)
        for way in (way for way in offers[site].ways if way != offers[site].taken):
            with overrides(decisions=[f"{site}={way}"]):
                plan = compiled_right(model, x).graphs[0][0]
            assert any(isinstance(step, Call) for step in plan.steps) == (way == "aten")


def test_an_op_with_an_unused_result_can_run_in_aten():
    with overrides(decisions=["op:max_pool2d_with_indices=aten"]):
        compiled = compiled_right(nn.Sequential(nn.Tanh(), nn.MaxPool2d(2)), torch.randn(2, 3, 8, 8))
    assert [x.target for x in compiled.graphs[0][0].steps if isinstance(x, Call)] == [
        "aten.max_pool2d_with_indices.default"
    ]


@pytest.mark.parametrize("options", [{"strict": True}, {"library": False}])
def test_aten_is_no_alternative_where_the_options_forbid_it(options):
    with (
        pytest.raises(OverrideError, match="no pass offers op:addmm=aten"),
        overrides(decisions=["op:addmm=aten"]),
    ):
        compiled_right(Layers(), torch.randn(8, 96), **options)


@pytest.mark.parametrize(
    ("text", "cause"), [("store", "KIND:TENSOR=WAY"), ("fusion:x=keep", "inline, store")]
)
def test_a_wrong_decision_is_named(text, cause):
    with pytest.raises(OverrideError, match=cause), overrides(decisions=[text]):
        pass


def test_stored_decisions_outlive_ways_that_a_release_lacks():
    decisions = {Site("winograd", "t1"): "f4", Site("layout", "t2.image"): "dim3"}
    assert as_numbers(decisions) == {"layout:t2.image": 3, "winograd:t1": 2}
    assert from_numbers(as_numbers(decisions) | {"fusion:t3": 9, "later:t4": 0}) == decisions


def test_repeated_layers_share_one_subprogram_that_has_their_kernel():
    rules = rules_for(Layers(6), torch.randn(96, 96))
    product = max(rules.counts, key=lambda x: (len(reductions_in(*x.roots)), rules.counts[x]))
    found = openings(rules, [product])
    assert sorted(len(x.places) for x in found) == [5]  # the first layer reads no scans
    for opening in found:
        verify(opening.subprogram.given.program)
        assert product in opening.start.counts and len(opening.start.graph.steps) <= 5
    assert rules.part(rules.cutter.whole()).counts == rules.counts


@pytest.fixture
def fused_takes(monkeypatch, tmp_path):
    """Sets the predicted time of a product that is fused into a norm. Any other kernel takes 0.5."""

    def predict(seconds, once_chosen=None):
        def made_up(kernel, machine, state, chooses):
            if len(reductions_in(*kernel.roots)) != 3:
                return 0.5
            return once_chosen if chooses and once_chosen else seconds

        monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / f"{seconds} {once_chosen}"))
        monkeypatch.setattr(variants, "predicted_seconds", made_up)

    return predict


@pytest.mark.parametrize(
    ("seconds", "once_chosen", "splits"),
    [(0.9, None, False), (1.1, None, False), (2, None, True), (2, 1, False)],
)
def test_only_a_clear_prediction_overrules_the_rules(fused_takes, seconds, once_chosen, splits):
    fused_takes(seconds, once_chosen)
    compiled = compiled_right(Layers(4), torch.randn(96, 96))
    assert len(compiled.parts) == (17 if splits else 13) and len(ways_of(compiled)) == 4 * splits


def test_predictions_decide_for_symbolic_sizes_and_quantised_weights(fused_takes):
    fused_takes(2)
    model = Layers()
    compiled = compiled_right(model, torch.randn(256, 96), dynamic=True)
    x = torch.randn(37, 96)
    assert (
        relative_error(compiled(x), model(x)) < 2e-6 and len(compiled.graphs) == len(ways_of(compiled)) == 1
    )
    torch._dynamo.reset()
    quantised, x = Compiled(model, weights="int8"), torch.randn(256, 96)
    got = quantised(x)
    model.layers[0].weight.data = tilewright.dequantize(tilewright.quantize(model.layers[0].weight, "int8"))
    assert relative_error(got, model(x)) < 2e-6 and len(ways_of(quantised)) == 1


def test_the_rules_decide_where_times_must_not(fused_takes):
    fused_takes(2)
    assert not ways_of(compiled_right(Layers(), torch.randn(256, 96), batch_invariant=True))


@pytest.mark.parametrize("library", [False, True])
def test_predictions_decide_for_a_gpu_but_keep_its_library_calls(monkeypatch, tmp_path, library):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(variants, "predicted_seconds", lambda x, *_: len(reductions_in(*x.roots)) ** 3 + 0.1)
    x = torch.randn(1, 2, 128, 64).bfloat16()
    report = tilewright.explain(
        lambda x: F.scaled_dot_product_attention(x, x, x), x, target="cuda:90", library=library
    )
    assert (len(report.kernels) == 1) == (not report.decisions) == library


@pytest.mark.parametrize(
    ("length", "dynamic", "stores"), [(256, False, True), (256, True, False), (2048, False, False)]
)
def test_no_prediction_has_long_attention_store_its_scores(monkeypatch, tmp_path, length, dynamic, stores):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(variants, "predicted_seconds", lambda x, *_: len(reductions_in(*x.roots)) ** 3 + 0.1)
    compiled = Compiled(lambda x: (x @ x.mT).softmax(-1) @ x, dynamic=dynamic)
    compiled(torch.randn(length, 24))
    largest = max(hint(x.memory.numel) for part in compiled.parts for x in part.operands)
    assert (largest >= length**2) == stores


def test_a_fault_among_the_alternatives_leaves_the_rules_graph(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(variants, "predicted_seconds", lambda *_: 1 / 0)
    assert len(compiled_right(Layers(), torch.randn(256, 96)).parts) == 4
    assert "weighing its alternatives failed. Tilewright failed with ZeroDivisionError" in caplog.text


def test_explain_and_bundles_show_the_decisions(fused_takes, monkeypatch, tmp_path, capsys):
    fused_takes(2)
    monkeypatch.setattr(explain, "probed_pace", lambda *_: 2)
    model, x = Layers(), torch.randn(256, 96)
    with torch.no_grad():
        report = tilewright.explain(model, x, freeze=True)
    (decision,) = report.decisions
    assert (decision.source, decision.seconds_before, decision.seconds_after) == ("predicted", 6, 4)
    assert f"predicted times of 6 s before and 4 s after:\n  {decision.ways[0]}" in str(report)
    tilewright.compile(model, x).save(tmp_path / "m.tw")
    assert (
        command(capsys, "explain", tmp_path / "m.tw")["decisions"]
        == json.loads(report.to_json())["decisions"]
    )


def test_explain_flags_a_kernel_that_is_far_from_its_bound():
    x = torch.randn(512, 512)
    assert "far from its bound" in str(tilewright.explain(torch.lgamma, x))
    assert "far from its bound" not in str(tilewright.explain(torch.mm, x, x))


class MadeUpGraphTimes:
    """In place of real timings of graphs: a function of each one's plan."""

    def __init__(self, monkeypatch):
        self.timed, load_plan = 0, CpuEngine.load_plan

        def keeping_the_plan(engine, plan, *rest):
            run = load_plan(engine, plan, *rest)
            run.plan = plan
            return run

        monkeypatch.setattr(CpuEngine, "load_plan", keeping_the_plan)
        monkeypatch.setattr(GraphWorkload, "time", lambda workload, runs: self.time(workload, runs))
        monkeypatch.setattr("tilewright.tuning.decision_search.LEAST_SHARE", 0)
        monkeypatch.setattr("tilewright.tuning.decide.VARIANTS", 0)
        monkeypatch.setattr("tilewright.autotune.decision_search.COMBINED", 0)
        monkeypatch.setattr("tilewright.tuning.subprogram_search.WAYS", ["op"])
        self.aten_takes = lambda plan, inputs: 0.5

    def time(self, workload, runs):
        self.timed += 1
        return [self.seconds(run.plan, workload.inputs) for run in runs]

    def seconds(self, plan, inputs):
        targets = [x.target for x in plan.steps if isinstance(x, Call)]
        return self.aten_takes(plan, inputs) if set(targets) == {"aten.cumsum.default"} else 1 + len(targets)


@pytest.fixture
def graph_times(made_up, monkeypatch):
    return MadeUpGraphTimes(monkeypatch)


def scanned(x):
    return (x * 2).cumsum(1).tanh()


def search(function=scanned, **options):
    class Model(nn.Module):
        def forward(self, x):
            return function(x)

    return ways_of(
        compiled_right(Model(), torch.rand(1024, 320) / 320, **{"tune": "search", "budget": 600} | options)
    )


def test_a_search_hands_an_op_to_aten_and_the_database_remembers(graph_times, database, tmp_path, capsys):
    assert search(tune="predict") == []
    assert search() == ["op:cumsum=aten"]
    timed = graph_times.timed
    assert search() == search(tune="predict") == ["op:cumsum=aten"] and graph_times.timed == timed
    assert search(tune="predict", library=False) == []

    command(capsys, "db", "export", tmp_path / "trials.jsonl")
    kernels = [x for x in stored(database) if x.study.family != DECISIONS]
    assert len(list(read_records(tmp_path / "trials.jsonl"))) == len(kernels) < len(stored(database))
    command(capsys, "db", "export", tmp_path / "sources.csv", "--sources")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_STORAGE", str(tmp_path / "other.db"))
        command(capsys, "db", "import", tmp_path / "trials.jsonl", "--no-dashboard")
        assert search() == ["op:cumsum=aten"] and graph_times.timed == timed


def test_a_finished_search_of_schedules_alone_is_not_repeated(graph_times):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tilewright.driver.deciding.LEAST_BUDGET", 1000)
        assert search() == []
    assert search() == [] and not graph_times.timed
    assert search(budget=700) == ["op:cumsum=aten"]


def test_a_search_passes_over_a_kernel_that_only_copies(graph_times, caplog):
    def updated(x):
        return x.index_add(0, torch.arange(8), x[:8]).tanh() + x, torch.cat([x, x]).cumsum(1), x.clone()

    torch._dynamo.reset()
    compiled = Compiled(updated, strict=False, library=True, tune="search", budget=600)
    torch.testing.assert_close(compiled(x := torch.rand(1024, 320) / 320), updated(x))
    assert "failed" not in caplog.text and graph_times.timed


def test_a_winner_that_slows_the_whole_graph_is_dropped(graph_times):
    def far_apart(x):
        for _ in range(3):
            x = x.sum(0, keepdim=True).softmax(1).roll(1, 1) @ x.mT @ x / 1024 + x
        return x.cumsum(1)

    graph_times.aten_takes = lambda plan, inputs: 0.5 if len(plan.steps) < 6 else 1.1
    assert search(far_apart) == search(far_apart, tune="predict") == []
    assert graph_times.timed


@pytest.mark.parametrize(("elsewhere", "ways"), [(0.9, ["op:cumsum=aten"]), (1.5, [])])
def test_a_winner_must_hold_at_another_size(graph_times, elsewhere, ways):
    graph_times.aten_takes = lambda plan, inputs: 0.5 if inputs[-1].shape == (1024, 320) else elsewhere
    assert search(dynamic=True) == ways


def test_a_prediction_leaves_a_tuned_kernel_alone(made_up, fused_takes):
    model, x = Layers(), torch.randn(256, 96)
    fused_takes(2)
    with overrides(disabled=["decide"]):
        compiled_right(model, x, tune="search", budget=600)
    assert ways_of(compiled_right(model, x)) == []


A, B, C = ((Site("fusion", name), "store") for name in "abc")


def searched(seconds, count=1):
    """The winner among the changes A, B and C, and all trials. One kernel has `count` schedules."""

    def changes(decisions):
        return [(x, decisions | {x}, 1) for x in (A, B, C) if x not in decisions]

    def measure(candidates):
        return [seconds(x.decisions, dict(x.schedules).get("kernel", 0)) for x in candidates]

    found = DecisionSearch(changes, lambda _: {"kernel": count}, measure, frozenset())
    trials = list(found.trials(Candidate(frozenset())))
    return found.winners[-1][0], trials


def test_optuna_finds_changes_that_gain_only_together():
    winner, _ = searched(lambda decisions, _: 0.5 if decisions == {A, B} else 1 + 0.05 * len(decisions))
    assert winner.decisions == {A, B}


def test_optuna_finds_a_change_that_gains_only_under_another_schedule():
    def seconds(decisions, schedule):
        return 2 if decisions - {C} else 0.5 if decisions and schedule == 1 else 1 + 0.1 * len(decisions)

    assert searched(seconds, count=2)[0] == Candidate(frozenset({C}), frozenset({("kernel", 1)}))


def test_a_wrong_candidate_never_wins():
    def seconds(decisions, _):
        if A in decisions:
            raise Rejected("its results differ", State.WRONG)
        return 0.5 ** len(decisions)

    winner, trials = searched(seconds)
    assert winner.decisions == {B, C} and State.WRONG in [trial.state for _, trial in trials]
