"""What the first release stored opens whole and does its job. `make_stored.py` made the files."""

import dataclasses
import json
import lzma
import math
from contextlib import closing

import numpy as np
import pytest
import torch
from make_stored import SEARCH, STORED, block, block_inputs, explained, searched
from support import check

import tilewright
from tilewright.autotune.db.database import Database
from tilewright.cli import main
from tilewright.costmodel.cpu import features, model
from tilewright.costmodel.cpu.prices import PRIOR
from tilewright.costmodel.gpu.reference_kernels import matmul_kernel
from tilewright.costmodel.records import read_records
from tilewright.costmodel.training import grouped, kernel_of
from tilewright.ir.dtypes import DType
from tilewright.ir.parser import parse
from tilewright.jit.target import named_targets
from tilewright.measure.worker import Worker
from tilewright.passes.lower import space_of
from tilewright.passes.target.machine import gpu_machine
from tilewright.sweep import runner
from tilewright.sweep.spec import read_spec
from tilewright.tuning.predict import cost_model


def unpacked(name):
    return lzma.decompress((STORED / f"{name}.xz").read_bytes())


def entries_in(path):
    with closing(Database(str(path))) as database:
        return database.entries()


@pytest.fixture
def run(capsys):
    def run(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def database(cache):
    (path := cache / "tuning.db").write_bytes(unpacked("tuning.db"))
    return path


@pytest.fixture
def winners(database, monkeypatch):
    """The stored winners by title. This machine passes for theirs, and can neither measure nor predict."""
    if not named_targets()["cpu:avx2"].runs_here:
        pytest.skip("the winners are for AVX2")
    entries = entries_in(database)
    study = entries[0].study
    caches = study.machine["l1_bytes"], study.machine["l2_bytes"]
    monkeypatch.setattr("tilewright.jit.target._cache_sizes", lambda: caches)
    processor = study.platform.hardware.rpartition(" (")[0]
    monkeypatch.setattr("tilewright.tuning.fingerprint._processor", lambda: processor)
    for name in ("start", "wait"):
        monkeypatch.setattr(Worker, name, lambda *_: None)
    monkeypatch.delattr(Worker, "measure")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield list({entry.study.id: entry.trial.schedule for entry in entries if entry.trial.won}.values())
    torch.set_num_threads(threads)


def test_a_tile_program_runs():
    compiled = tilewright.compile(STORED / "block.tile")
    inputs = block_inputs(11)
    torch.testing.assert_close(tuple(compiled(*inputs)), block(*inputs))


@pytest.mark.parametrize("tune", ["predict", "search"])
def test_a_winner_is_used_and_nothing_is_measured_again(tune, winners, run, monkeypatch):
    assert run("db", "prune")["trials"] == 0
    monkeypatch.delattr("tilewright.driver.planning.predicted_schedule")
    compiled = check(searched, torch.randn(48, 64), torch.randn(64, 80), **SEARCH | {"tune": tune})
    (schedule,) = compiled.graphs[0][0].schedules.values()
    assert winners[-1].items() <= schedule.items()


def test_a_sweep_finds_its_points_finished_and_takes_their_winners(winners, run, monkeypatch):
    points = read_spec(STORED / "sweep.toml")
    assert [(x.name, x.options.get("weights"), x.sampler) for x in points] == [
        ("linear", None, "ours"),
        ("linear", "int8", "ours"),
        ("attention", None, "random"),
    ]
    taken, search = [], runner._Tuner._search

    def watched(*arguments):
        taken.extend((found := search(*arguments)).values())
        return found

    monkeypatch.setattr(runner._Tuner, "_search", watched)
    monkeypatch.setattr(runner, "RACE_SECONDS", 0)
    monkeypatch.setattr("tilewright.bench.race.BURST_SECONDS", 0)
    outcomes = run("sweep", STORED / "sweep.toml")["points"]
    assert [(x["status"], x["trials"]) for x in outcomes] == [("stored", 6), ("stored", 5), ("stored", 6)]
    assert taken == winners[:3]


def test_the_database_is_listed_whole_and_trained_on(database, run):
    rows, listed = json.loads(unpacked("export.json")), run("db", "list")
    assert listed["trials"] == len(rows)
    assert len({(x["title"], *x["dtypes"]) for x in listed["studies"]}) == len(listed["studies"]) == 4
    assert all(old.items() <= new.items() for old, new in zip(rows, run("db", "export"), strict=True))
    assert all(parse(row["kernel"]) for row in {row["signature"]: row for row in rows}.values())
    assert run("train", "--no-corpus")["from_database"] == sum(row["seconds"] is not None for row in rows)


@pytest.mark.parametrize("name", ["export.jsonl", "export.csv", "export.json"])
def test_an_export_is_imported_whole(name, database, cache, run):
    (cache / name).write_bytes(unpacked(name))
    run("db", "import", cache / name, "--no-dashboard", "--storage", cache / "new.db")
    assert entries_in(cache / "new.db") == entries_in(database)
    assert run("db", "import", cache / name, "--no-dashboard")["added"] == 0


@pytest.mark.parametrize("change", ["added", "removed"])
def test_a_trained_model_predicts_what_it_did_when_features_are(change, cache, monkeypatch, caplog):
    """Fails too when a feature or an event changes its meaning and keeps its name."""
    (cache / "cost-model.npz").write_bytes((STORED / "cost-model.npz").read_bytes())
    machine_features, traffic = features.machine_features, features.Description._traffic

    def changed(values, removed):
        if change == "removed":
            del values[removed]
        return values | {"novel": 3}

    monkeypatch.setattr(features, "machine_features", lambda x: changed(machine_features(x), "L1 bytes"))
    monkeypatch.setattr(features.Description, "_traffic", lambda x: changed(traffic(x), "tasks"))
    monkeypatch.setitem(PRIOR, "multiplies", 9)
    groups, errors = grouped(read_records(STORED / "records.jsonl.xz")), []
    for group, then in zip(groups, json.loads(unpacked("predictions.json")), strict=True):
        subject = kernel_of(group[0].kernel), group[0].machine
        space = space_of(*subject)
        # Features are relative to the heuristic's choice, which is free to change.
        space = dataclasses.replace(space, default=space.complete(then["default"]))
        monkeypatch.setattr(model, "space_of", lambda *_, space=space: space)
        seconds = cost_model().seconds(*subject, [x.schedule for x in group], group[0].cache)
        errors += [*abs(seconds / then["seconds"] - 1)]
        assert space.is_legal(cost_model().best(*subject, group[0].cache))
    # Without an event, the few schedules that it dominates are predicted otherwise.
    assert max(errors) < 1e-3 if change == "added" else 0 < np.median(errors) < 0.02
    assert not caplog.text


def test_a_trained_gpu_model_keeps_what_it_learnt(cache, caplog):
    """Its timings favoured two warps, against the analytic estimate."""
    kernel, machine = matmul_kernel(1024, 1024, 1024, DType.f16, False), gpu_machine("cuda:80")
    blocks = {"block_m": 64, "block_n": 64, "block_k": 32, "stages": 3}
    pair = [{**space_of(kernel, machine).default, **blocks, "warps": warps} for warps in (2, 4)]
    shipped = np.divide(*cost_model().seconds(kernel, machine, pair))
    (cache / "gpu.npz").write_bytes((STORED / "gpu.npz").read_bytes())
    assert np.divide(*cost_model().seconds(kernel, machine, pair)) < 0.6 < shipped
    assert space_of(kernel, machine).is_legal(cost_model().best(kernel, machine))
    assert not caplog.text


def test_timing_records_are_read_whole_and_trained_on(cache, run):
    rows = [*map(json.loads, unpacked("records.jsonl").splitlines())]
    records = list(read_records(STORED / "records.jsonl.xz"))
    assert [(x.kernel, x.schedule, x.seconds) for x in records] == [
        (x["kernel"], x["schedule"], x["seconds"] or math.inf) for x in rows
    ]
    assert run("train", STORED / "records.jsonl.xz", "--no-corpus")["records"] == len(rows)


def test_explain_keeps_every_key_of_its_json_and_each_attribute_of_that_name():
    def keys(value, path=""):
        if isinstance(value, dict):
            return {key for name, own in value.items() for key in keys(own, f"{path}.{name}")}
        if isinstance(value, list):
            return {key for own in value for key in keys(own, f"{path}[]")}
        return {f"{path}: {type(value).__name__}"}

    then, today = json.loads(unpacked("explain.json")), json.loads((report := explained()).to_json())
    assert keys(then) <= keys(today)
    assert then["version"] == today["version"]
    assert report.graphs == then["graphs"]
    for part in ("kernels", "fallbacks", "weights"):
        assert then[part][0].keys() <= {*dir(getattr(report, part)[0])}
