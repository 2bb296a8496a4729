import dataclasses
import json
import math
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tuning_harness import MACHINE, command, instances_of, matmul_kernel

import tilewright
from tilewright.autotune.trial import Busy
from tilewright.cli import main
from tilewright.costmodel.cpu.candidates import columns_of, hedged
from tilewright.costmodel.cpu.features import Description
from tilewright.costmodel.cpu.gemm_cost import GemmCost
from tilewright.costmodel.cpu.kernel_summary import KernelSummary
from tilewright.costmodel.cpu.prices import CLOCK, PRIOR
from tilewright.costmodel.cpu.tilings import Tilings
from tilewright.costmodel.forest import load_forests, save_forests
from tilewright.costmodel.gpu.reference_kernels import matmul_kernel as plain_matmul
from tilewright.costmodel.model import SHIPPED, TRAINED, kind_of, load_model, read_model
from tilewright.costmodel.records import (
    HOT,
    CacheState,
    Record,
    RecordError,
    cache_states,
    read_records,
    write_records,
)
from tilewright.costmodel.training import examples_of, fit_prices, grouped, kernel_of, read_corpus, train
from tilewright.costmodel.xgboost_fit import fit_forest
from tilewright.ir.dtypes import DType
from tilewright.ir.printer import to_text
from tilewright.ir.tile import Assign, Dot, statements
from tilewright.jit.target import named_targets
from tilewright.passes.analysis.work import trip_count
from tilewright.passes.cpu.staging import Scratch
from tilewright.passes.lower import apply_schedule, space_of
from tilewright.passes.target.machine import GPU
from tilewright.passes.tile.tiling import tile
from tilewright.tuning import probe
from tilewright.tuning.predict import cost_model

SERVER = named_targets()["cpu:avx512"].machine(64)
PHONE = named_targets()["cpu:neon"].machine(8)


@pytest.fixture(scope="module")
def matmul():
    return matmul_kernel(96, 100, 128)


@pytest.fixture(scope="module")
def assorted():
    def model(x, index, image, weight):
        attended = (x @ x.mT).softmax(-1) @ x
        scattered = x.index_add(0, index, x[index])
        return attended.cumsum(-1), scattered.amax(1), x.sum() + 1, torch.conv2d(image, weight, padding=1)

    inputs = (
        torch.ones(2, 90, 24),
        torch.tensor([1, 0, 1]),
        torch.ones(1, 8, 30, 30),
        torch.ones(9, 8, 3, 3),
    )
    return [x.kernel for dynamic in (False, True) for x in instances_of(model, *inputs, dynamic=dynamic)]


def samples(kernel, machine=MACHINE, count=20, seed=0):
    rng = random.Random(seed)
    return [space_of(kernel, machine).sample(rng) for _ in range(count)]


def describe(kernel, schedules, prices=PRIOR):
    return Description(
        KernelSummary(kernel, MACHINE, HOT), columns_of(space_of(kernel, MACHINE), schedules), prices
    )


def records_of(kernel, seconds, count=60):
    return [Record(to_text(kernel), x, MACHINE, "made up", seconds(x)) for x in samples(kernel, count=count)]


def test_the_features_of_a_matmul(matmul):
    space = space_of(matmul, MACHINE)
    columns = [axis.name for axis in space.axes].index("n")
    tiles = {
        "block_m": 32,
        "block_n": 100,
        "block_k": 128,
        "vector": columns,
        "rows": 4,
        "vectors": 3,
        "pack": 1,
    }
    description = describe(matmul, [{**space.default, **tiles, "split": 1}])
    features = {name: np.ravel(value)[0] for name, value in description.columns().items()}
    assert features["work"] == 2 * 96 * 100 * 128
    assert features["balance"] == 3 / 4
    assert features["first vector use"] == pytest.approx(100 / 104)
    assert features["first register pressure"] == (4 * 3 + 3 + 1 + 1) / 16  # the last for the tail's mask
    assert features["tile over L1"] == 4 * (32 * 128 + 128 * 100 + 32 * 100) / (32 << 10)
    assert description.events["multiplies"][0] == pytest.approx(96 * 13 * 128)
    # Each of the three tasks packs all of the right operand.
    assert description.events["staged"][0] == pytest.approx(3 * 13 * 128)


def test_tiles_that_a_causal_mask_skips_are_not_counted():
    def multiplies(is_causal, block):
        attention = lambda *x: F.scaled_dot_product_attention(*x, is_causal=is_causal)  # noqa: E731
        (instance,) = instances_of(attention, *torch.ones(3, 1, 1, 256, 32).unbind())
        schedule = space_of(instance.kernel, MACHINE).default | {"block_m": 64, "block_k1": block, "split": 1}
        return describe(instance.kernel, [schedule]).events["multiplies"][0]

    assert multiplies(True, 64) / multiplies(False, 64) == 10 / 16
    assert multiplies(True, 256) == multiplies(False, 256)


def test_the_features_follow_the_code_that_is_generated():
    kernel = matmul_kernel(64, 96, 128)
    schedules = [x for x in samples(kernel, count=80) if min(x["block_m"], x["block_n"], x["block_k"]) >= 16]
    features = describe(kernel, schedules).columns()
    staged = (
        features["first vector operand is staged"].astype(int) + features["first other operand is staged"]
    )
    programs = [apply_schedule(kernel, schedule, MACHINE).programs[0] for schedule in schedules]
    assert staged.tolist() == [sum(t.name.startswith("packed") for t in x.scratch) for x in programs]
    assert len(set(staged)) > 1
    tasks = features["tasks per thread"] * MACHINE.threads
    assert tasks.tolist() == [trip_count(program.grid) for program in programs]


@pytest.mark.parametrize("machine", [MACHINE, SERVER], ids=["avx2", "avx512"])
@pytest.mark.parametrize("dtype", [DType.f32, DType.bf16, DType.f64])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_model_and_lowering_agree_on_a_named_vector_axis_and_on_staging(is_transposed, dtype, machine):
    """They share the rules, but each describes the operands to them in its own way."""
    for sizes in ((64, 96, 128), (192, 160, 320), (16, 384, 200)):
        kernel = plain_matmul(*sizes, dtype, is_transposed)
        space, summary = space_of(kernel, machine), KernelSummary(kernel, machine, HOT)
        schedules = [x | {"split": 1, "grouped": 0} for x in samples(kernel, machine, 80) if x["vector"] >= 0]
        schedules = [x for x in schedules if min(x["block_m"], x["block_n"], x["block_k"]) >= 16]
        cost = GemmCost(summary.statements[0], Tilings(summary, columns_of(space, schedules)), {})
        staged = cost.shape["vector operand is staged"] * 1 + cost.shape["other operand is staged"]
        assert schedules
        for schedule, vector, count in zip(schedules, cost.vector, staged, strict=True):
            scratch = Scratch(machine, schedule, space.axes[schedule["vector"]].name)
            body = statements(scratch.assign_slots(tile(kernel, schedule, parallel_scatter=False).body))
            (dot,) = (x for x in body if isinstance(x, Assign) and isinstance(x.value, Dot))
            assert scratch.vector_lane(dot).name == space.axes[vector].name, schedule
            assert sum(var.name.startswith("packed") for var in scratch.slots) == count, schedule


@pytest.mark.parametrize("machine", [MACHINE, SERVER, PHONE, GPU], ids=["avx2", "avx512", "neon", "gpu"])
def test_every_kernel_gets_legal_schedules_and_finite_times(assorted, machine):
    model = load_model()
    assert len(assorted) >= 8
    for kernel in assorted[:: 3 if machine.is_gpu else 1]:
        space, ranked = space_of(kernel, machine), model.rank(kernel, machine)
        assert all(map(space.is_legal, [model.best(kernel, machine), ranked[0], *ranked]))
        with np.errstate(all="raise", under="ignore"):
            seconds = model.seconds(kernel, machine, samples(kernel, machine, 5))
        assert np.isfinite(seconds).all() and (seconds > 0).all()


def test_trees_of_noise_do_not_lead_far_from_the_analytic_estimate(assorted):
    shipped = load_model()
    noise = np.random.default_rng(0).normal(0, 0.003, shipped.ranking.leaves.shape)
    model, ratios = (
        dataclasses.replace(shipped, ranking=dataclasses.replace(shipped.ranking, leaves=noise)),
        [],
    )
    for kernel in [*assorted, matmul_kernel(49, 256, 256), matmul_kernel(200, 96, 512)]:
        before, after = describe(
            kernel, [space_of(kernel, MACHINE).default, model.best(kernel, MACHINE)], model.prices
        ).seconds
        ratios.append(after / before)
    assert min(ratios) < 1 and max(ratios) < 1.2


def test_the_runners_up_differ_from_the_first_where_that_costs_little():
    rows = np.array([[0, 0, 0, 0], [0, 0, 0, 1], [1, 1, 1, 2], [2, 2, 2, 3]])
    assert hedged(rows, np.array([0, 0.001, 0.002, 1])) == [0, 2, 1, 3]


@pytest.mark.parametrize("threads", [8, 16, 64])
@pytest.mark.parametrize("sizes", [(1024, 1024, 1024), (1, 4096, 4096), (128, 3072, 768), (8192, 64, 256)])
def test_a_large_matmul_keeps_a_server_busy(sizes, threads):
    """No record has so many threads, so this checks the model's arithmetic."""
    model, seconds = load_model(), []
    for machine in (named_targets()["cpu:avx512"].machine(count) for count in (2, threads)):
        schedule = model.best(kernel := matmul_kernel(*sizes, machine), machine)
        seconds += list(model.seconds(kernel, machine, [schedule]))
    assert trip_count(apply_schedule(kernel, schedule, machine).programs[0].grid) >= threads
    assert 1.5 < seconds[0] / seconds[1] < threads


def test_weights_from_memory_are_predicted_to_be_slower():
    (instance,) = instances_of(lambda x, w: x @ w.T, torch.ones(1, 256), torch.ones(256, 256))
    kernel, (state,) = instance.kernel, cache_states([instance] * 1000).values()
    assert state.graph_bytes == 1000 * 4 * (256 * 256 + 512)
    cold, hot = (
        load_model().seconds(kernel, MACHINE, [space_of(kernel, MACHINE).default], x) for x in (state, HOT)
    )
    assert cold > 1.3 * hot


def test_a_knob_that_was_never_trained_on_keeps_its_default_and_the_others_are_still_chosen(monkeypatch):
    kernel, model = matmul_kernel(200, 96, 512), load_model()
    space = space_of(kernel, MACHINE)
    space = dataclasses.replace(space, default=space.default | {"rows": 1})  # so that much is faster

    def best(values):
        choices, default = {**space.choices, "novel": values}, {**space.default, "novel": values[0]}
        wider = dataclasses.replace(space, choices=choices, default=default)
        monkeypatch.setattr("tilewright.costmodel.cpu.model.space_of", lambda *_: wider)
        return dict(model.best(kernel, MACHINE))

    assert best((1,)) == space.default | {"novel": 1}
    chosen = best((0, 1, 2))
    assert chosen.pop("novel") == 0 and chosen != space.default


def test_every_event_has_a_price(assorted):
    for kernel in assorted:
        assert describe(kernel, samples(kernel, count=2)).events.keys() <= PRIOR.keys()


def test_prices_follow_the_timings_and_stay_put_where_those_say_nothing():
    truth, records = {**PRIOR, "stalls": 4 * PRIOR["stalls"], "tasks": 0}, []
    for kernel in (matmul_kernel(96, 100, 128), matmul_kernel(24, 300, 64)):
        seconds = describe(kernel, schedules := samples(kernel, count=150), truth).seconds
        records += [
            Record(to_text(kernel), x, MACHINE, "", t) for x, t in zip(schedules, seconds, strict=True)
        ]
    prices = fit_prices(examples_of(records, importance=100))
    assert prices["stalls"] / prices[CLOCK] > 3 * PRIOR["stalls"] / PRIOR[CLOCK]
    assert 0 < prices["tasks"] / prices[CLOCK] < PRIOR["tasks"] / PRIOR[CLOCK]
    assert prices["byte multiplies"] == PRIOR["byte multiplies"]


def test_a_slow_cpu_says_nothing_about_others_with_its_vectors(matmul):
    slow, unseen = (dataclasses.replace(MACHINE, l2_bytes=MACHINE.l2_bytes * n) for n in (2, 4))
    schedules = samples(matmul, count=60)
    seconds = describe(matmul, schedules).seconds
    records = [
        Record(to_text(matmul), x, machine, str(factor), factor * own)
        for machine, factor in ((MACHINE, 1), (slow, 3))
        for x, own in zip(schedules, seconds, strict=True)
    ]
    model = train(examples_of(records))
    for machine, factor in ((MACHINE, 1), (slow, 3), (unseen, 1)):
        assert np.median(model.seconds(matmul, machine, schedules) / seconds) == pytest.approx(
            factor, rel=0.15
        )


def test_the_probe_scales_reported_times_and_runs_once(monkeypatch, tmp_path):
    def explained(folder, factor):
        def timed(engine):
            if not factor:
                raise Busy("another program runs")
            default = space_of(kernel, engine.machine).default
            return {kernel: factor * load_model().seconds(kernel, engine.machine, [default])[0]}

        monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / folder))
        monkeypatch.setattr(probe, "_timed", timed)
        monkeypatch.setattr(probe, "_paces", {})
        (report,) = tilewright.explain(torch.matmul, torch.ones(200, 200), torch.ones(200, 200)).kernels
        return report.predicted_seconds, report.bound_seconds, report.source

    kernel = matmul_kernel(64, 64, 64)
    predicted, bound, source = explained("busy", None)
    assert explained("slow", 3) == (pytest.approx(3 * predicted), pytest.approx(3 * bound), source)
    assert explained("slow", 5) == explained("busy", 3)


def test_times_under_two_emitters_are_not_compared():
    record = Record("", {}, MACHINE, "", 1)
    assert len(grouped([record, Record.from_json(record.to_json() | {"emitter": "older"})])) == 2


def test_a_model_is_saved_with_its_prices(tmp_path, matmul):
    shipped, schedules = load_model(), samples(matmul)
    model = dataclasses.replace(
        shipped, prices={**shipped.prices, "stalls": 9.0}, paces={kind_of(MACHINE): 7}
    )
    model.save(tmp_path / "model")
    read = read_model(tmp_path / "model")
    assert (read.seconds(matmul, MACHINE, schedules) == model.seconds(matmul, MACHINE, schedules)).all()
    assert read.digest == model.digest != shipped.digest


def scores(groups):
    """The mean scores of the shipped model and of the heuristic, and the median error of predicted times."""
    model, ours, heuristic, errors = load_model(), [], [], []
    for group in groups:
        kernel, machine, schedules = kernel_of(group[0].kernel), group[0].machine, [x.schedule for x in group]
        measured = np.array([record.seconds for record in group])
        predicted = model.seconds(kernel, machine, schedules, group[0].cache)
        ours.append(measured.min() / measured[predicted.argmin()])
        heuristic.append(measured.min() / measured[0])
        errors.append(np.median(abs(predicted / measured - 1)))
    return np.mean(ours), np.mean(heuristic), np.median(errors)


def test_the_shipped_model_ranks_its_corpus_better_than_the_heuristic():
    """Fails when the features or the space have changed and the model has not been trained again."""
    corpus = read_corpus()
    assert len(corpus) >= 20_000 and sum(path.stat().st_size for path in TRAINED.glob("*.npz")) <= 2e6
    ours, heuristic, error = scores(grouped(corpus)[::15])
    assert ours > max(heuristic, 0.95) and error < 0.1


def test_the_shipped_model_carries_over_to_families_that_it_was_not_trained_on():
    unseen = list(read_records(Path(__file__).with_name("unseen-families.jsonl.xz")))
    assert {x.source for x in unseen}.isdisjoint(x.source for x in read_corpus())
    ours, heuristic, error = scores(grouped(unseen))
    assert ours > max(heuristic, 0.93) and error < 0.3


def test_refitting_follows_the_timings_of_one_kernel(matmul):
    model, unseen = load_model(), samples(matmul, count=100, seed=1)

    def seconds(schedule):
        return model.seconds(matmul, MACHINE, [schedule])[0] * (3 if schedule["unroll"] == 1 else 4)

    records = records_of(matmul, seconds, count=30)
    refitted = model.refitted([*records[1:], dataclasses.replace(records[0], seconds=math.inf)])
    assert np.median(abs(refitted.seconds(matmul, MACHINE, unseen) / [*map(seconds, unseen)] - 1)) < 0.06
    assert (refitted.seconds(matmul, PHONE, unseen) == model.seconds(matmul, PHONE, unseen)).all()


def test_predicting_loads_no_xgboost():
    script = """
import sys, torch
torch.compile(torch.mm, backend="tilewright", options={"strict": True})(torch.ones(99, 99), torch.ones(99, 99))
assert "tilewright.costmodel.model" in sys.modules and "xgboost" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_saved_forest_predicts_what_it_was_fitted_on(tmp_path):
    rng = np.random.default_rng(0)
    columns = {"x": rng.integers(4, size=400) / 4, "y": rng.choice([np.nan, 1, 2], 400), "same": 7.0}
    labels = columns["x"] * np.nan_to_num(columns["y"], nan=5)
    save_forests(tmp_path / "forest", {"only": fit_forest(columns, labels, trees=100)})
    assert load_forests(tmp_path / "forest")["only"].predict(columns) == pytest.approx(labels, abs=0.01)


def test_groups_leave_each_level_out():
    x, groups = np.tile([0.0, 1.0], 100), np.arange(100).repeat(2)
    predicted = fit_forest({"x": x, "group": groups}, x + 10 * groups, groups=groups).predict(
        {"x": x, "group": groups}
    )
    assert predicted - predicted[0] == pytest.approx(x, abs=0.01)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.jsonl.xz"])
def test_records_come_back_as_written(tmp_path, name):
    records = [
        Record("é\n", {"split": 2}, MACHINE, "x", seconds, CacheState(("in0",), 9), "y")
        for seconds in (1e-6, math.inf)
    ]
    write_records(tmp_path / name, records)
    assert list(read_records(tmp_path / name)) == records


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "newer"),
        ({"version": "1"}, "version must be a number"),
        ({"seconds": -1}, "positive"),
        ({"schedule": [1]}, "not a record"),
        ({"machine": {}}, "not a record"),
        ({"machine": {**dataclasses.asdict(MACHINE), "threads": 0}}, "threads"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, change, message):
    good = Record("", {}, MACHINE, "", 1).to_json()
    (path := tmp_path / "a.jsonl").write_text(f"{json.dumps(good)}\n{json.dumps(good | change)}\n")
    with pytest.raises(RecordError, match=f"line 2: .*{message}"):
        list(read_records(path))


def test_a_trained_model_takes_the_place_of_the_shipped_one(tmp_path, monkeypatch, capsys, matmul):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    estimate = lambda schedule: describe(matmul, [schedule]).seconds[0]  # noqa: E731
    write_records(
        tmp_path / "a.jsonl", records_of(matmul, lambda x: estimate(x) * (1 if x["unroll"] == 1 else 3), 150)
    )
    pair = [{**space_of(matmul, MACHINE).default, "unroll": unroll} for unroll in (1, 2)]
    assert np.divide(*cost_model().seconds(matmul, MACHINE, pair)) > 0.9
    assert not main(["train", str(tmp_path), "--no-corpus", "--json"])
    assert json.loads(capsys.readouterr().out)["records"] == 150
    assert np.divide(*cost_model().seconds(matmul, MACHINE, pair)) < 3**-0.5  # over halfway to the truth


def with_array(name, change):
    def damage(path):
        with np.load(SHIPPED) as file:
            arrays = {**file, name: change(file[name])}
        np.savez(path, **{name: array for name, array in arrays.items() if array is not None})

    return damage


DAMAGE = {
    "empty": lambda path: path.touch(),
    "text": lambda path: path.write_text("not a model"),
    "cut": lambda path: path.write_bytes(SHIPPED.read_bytes()[:5000]),
    "zeros": lambda path: path.write_bytes((x := SHIPPED.read_bytes())[:9000] + bytes(9) + x[9009:]),
    "a folder": lambda path: path.mkdir(),
    "a GPU's": lambda path: path.write_bytes((TRAINED / "gpu.npz").read_bytes()),
    "newer": with_array("version", lambda x: x + 1),
    "no leaves": with_array("level.leaves", lambda x: None),
    "few leaves": with_array("ranking.leaves", lambda x: x[:, :5]),
    "NaN": with_array("ranking.leaves", lambda x: x * np.nan),
    "huge": with_array("level.leaves", lambda x: x + 1e9),
    "high node": with_array("ranking.features", lambda x: x + 9999),
    "low node": with_array("ranking.features", lambda x: x - 1),
    "float nodes": with_array("ranking.features", lambda x: x.astype(float)),
    "flat": with_array("ranking.features", np.ravel),
    "few names": with_array("ranking.names", lambda x: x[:-1]),
    "no prices": with_array("prices", lambda x: None),
    "no pace": with_array("paces", lambda x: np.array('{"a CPU": 0}')),
    "no clock": with_array("prices", lambda x: np.array("{}")),
    "negative price": with_array("prices", lambda x: np.array(json.dumps(PRIOR | {"tasks": -1}))),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_local_model_is_named_and_passed_over(tmp_path, caplog, damage):
    DAMAGE[damage](path := tmp_path / "cost-model.npz")
    assert load_model(path) is load_model()
    assert str(path) in caplog.text and "tilewright train" in caplog.text and path.exists()


def test_a_damaged_gpu_model_leaves_the_cpus_in_use(tmp_path, caplog):
    dataclasses.replace(load_model(), prices=PRIOR | {"stalls": 9}).save(path := tmp_path / "cost-model.npz")
    (tmp_path / "gpu.npz").write_bytes(path.read_bytes())
    model = load_model(path)
    assert (model.prices["stalls"], model.gpu_forests) == (9, None)
    assert str(tmp_path / "gpu.npz") in caplog.text


@pytest.mark.parametrize(
    ("wrap", "message"),
    [("{}", ": the kernel of record 1 is not valid"), ("[\n{}]", ", line 1: not valid JSON")],
)
def test_training_names_the_file_that_it_cannot_read(wrap, message, tmp_path, capsys):
    (path := tmp_path / "a.jsonl").write_text(
        wrap.format(json.dumps(Record("?", {}, MACHINE, "", 1).to_json()))
    )
    assert f"{path}{message}" in command(capsys, "train", path, code=1)["error"]


def test_training_on_nothing_is_an_error(tmp_path, capsys):
    assert main(["train", str(tmp_path), "-o", str(tmp_path / "out")]) == 1
    assert "no files of records" in capsys.readouterr().err
    assert main(["train", "--no-corpus", "--no-database", "-o", str(tmp_path / "out")]) == 1
    assert "no timings" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_heuristic_takes_a_small_window_whole():
    image = torch.ones(1, 64, 56, 56)
    pooling = instances_of(lambda x: F.max_pool2d(x, 3, 2, 1), image.to(memory_format=torch.channels_last))
    default = space_of(pooling[0].kernel, MACHINE).default
    assert (default["block_k"], default["block_k1"]) == (3, 3)
    depthwise = instances_of(
        lambda x, w: F.conv2d(x, w, padding=1, groups=64), image, torch.ones(64, 1, 3, 3)
    )
    assert space_of(depthwise[-1].kernel, MACHINE).default["unroll"] >= 3
