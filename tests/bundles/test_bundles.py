"""`tilewright.compile` and `tilewright.load`."""

import collections
import dataclasses
import io
import itertools
import json
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import tilewright
from tilewright.bundle import verify
from tilewright.bundle.build import BundleWarning
from tilewright.bundle.format import native
from tilewright.bundle.format.archive import BundleError
from tilewright.bundle.loader import Placement, planning_engine
from tilewright.bundle.signature import InputError
from tilewright.bundle.verify import CheckError
from tilewright.models.model import ModelError
from tilewright.passes import plugins
from tilewright.passes.debug import overrides
from tilewright.passes.target.machine import gpu_machine

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    extra: dict


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 48)

    def forward(self, x, shifts, scale=2.0):
        y = self.layer(x).relu() * scale + shifts["a"]
        return Scores(y, {"ends": Pair(y.sort().values[:, 0], y.amax(1)), "rows": x.shape[0], "none": None})


def inputs(batch):
    return torch.randn(batch, 16), {"a": torch.randn(batch, 1)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = Net().eval().requires_grad_(False), tmp_path_factory.mktemp("bundle") / "net é.tw"
    dynamic = {"x": {0: "batch"}, "shifts.a": {0: "batch"}}
    tilewright.compile(model, (*inputs(4), 2.0), dynamic=dynamic).save(path)
    return model, path


def assert_same(bundle, model, batch):
    given = inputs(batch)
    got, want = bundle(*given), model(*given)
    torch.testing.assert_close(got.logits, want.logits)
    torch.testing.assert_close(got.extra, want.extra)
    return got


def repacked(path, target, change):
    """As an ordinary zip tool would write it."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        manifest = json.loads(old.read("manifest.json"))
        change(manifest)
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "manifest.json" else old.read(name))
    return target


@pytest.mark.parametrize("batch", [1, 4, 37, 700])
def test_a_loaded_bundle_keeps_names_and_structure_at_any_size(saved, batch, monkeypatch):
    monkeypatch.setattr(pickle, "loads", None)
    model, bundle = saved[0], tilewright.load(saved[1])
    got = assert_same(bundle, model, batch)
    assert got.extra["ends"]._fields == ("low", "high")
    assert got[0] is got["logits"]
    x, shifts = inputs(batch)
    strided = x.T.contiguous().T
    torch.testing.assert_close(bundle(shifts=shifts, x=strided, scale=2.0).logits, model(x, shifts).logits)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, x, s: f(x[:, :8], s), r"x: expected f32\[batch, 16\].* got the shape \[3, 8\]"),
        (lambda f, x, s: f(x[0], s), r"x: expected f32\[batch, 16\]"),
        (lambda f, x, s: f(x.double(), s), r"x: expected a tensor f32\[batch, 16\].* got f64\[3, 16\]"),
        (lambda f, x, s: f(x.numpy(), s), "expected a tensor .* got ndarray"),
        (lambda f, x, s: f(x[:2], s), r"shifts.a: expected f32\[batch, 1\], which here is \[2, 1\]"),
        (lambda f, x, s: f(x[:0], {"a": s["a"][:0]}), "batch is 0, but must be at least 1"),
        (lambda f, x, s: f(x), "shifts.a is missing"),
        (lambda f, x, s: f(x, {"b": x}), "shifts must be a dict with a"),
        (lambda f, x, s: f(x, s, 3.0), "scale must be 2.0"),
        (lambda f, x, s: f(x, s, y=x), "y is not an input; expected x: f32"),
    ],
)
def test_a_wrong_call_is_told_what_was_expected(saved, call, message):
    with pytest.raises(InputError, match=message):
        call(tilewright.load(saved[1]), *inputs(3))


def test_weights_are_safetensors_and_are_mapped_from_the_file(saved):
    with zipfile.ZipFile(saved[1]) as archive:
        stored = safetensors.torch.load(archive.read("weights.safetensors"))
    weights = tilewright.load(saved[1]).contents.weights
    torch.testing.assert_close(weights, stored)
    assert sum(x.numel() for x in stored.values()) < 2 * 16 * 48  # the original is not kept beside the packed
    if Path("/proc/self/maps").exists():
        lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if saved[1].name in line]
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
        assert all(any(low <= x.data_ptr() < high for low, high in spans) for x in weights.values())


def test_threads_share_a_bundle_that_has_not_run_yet(saved):
    bundle = tilewright.load(saved[1])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda batch: assert_same(bundle, saved[0], batch), [1, 5, 9, 70] * 5))


@pytest.mark.parametrize(
    "change",
    [
        lambda entry: entry["cpu"]["features"].append("+not-on-any-cpu"),
        lambda entry: entry.update(compiler="of another release"),
    ],
)
def test_code_that_cannot_run_here_is_rebuilt_from_the_ir(saved, tmp_path, monkeypatch, change):
    path = repacked(saved[1], tmp_path / "other.tw", lambda manifest: change(manifest["builds"][0]["native"]))
    monkeypatch.setattr(native, "link", None)
    assert_same(tilewright.load(path), saved[0], 5)


def test_a_rebuild_keeps_the_schedules_of_every_range():
    with overrides(None, (), {"block_n": 16}):
        bundle = tilewright.compile(nn.Linear(8, 96), torch.randn(24, 8), dynamic={"input": {0: "n"}})
    (build,), engine = bundle.contents.manifest["builds"], planning_engine("cpu")
    (graph,) = Placement(bundle.contents, build, engine.device, engine).graphs
    keys = [tuple(key) for key, _ in graph.entry["plans"]]
    assert len(keys) > 2
    assert {x["block_n"] for key in keys for x in graph.plan(key, engine).schedules.values()} == {16}


def test_a_damaged_or_newer_bundle_is_refused(saved, tmp_path):
    whole, path = saved[1].read_bytes(), tmp_path / "bad.tw"
    members = zipfile.ZipFile(io.BytesIO(whole)).infolist()
    inside = [
        140,
        *((x.header_offset + after.header_offset) // 2 for x, after in itertools.pairwise(members)),
    ]
    flipped = (whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in inside)
    cases = [(b"", "empty"), (whole[:-100], "truncated"), (b"text", "not a bundle")]
    for content, message in [*cases, *((x, "damaged") for x in flipped)]:
        path.write_bytes(content)
        with pytest.raises(BundleError, match=message):
            tilewright.load(path)
    with pytest.raises(BundleError, match=r"version 2 .* Upgrade"):
        tilewright.load(repacked(saved[1], path, lambda manifest: manifest.update(version=2)))
    with pytest.raises(BundleError, match="damaged"):
        tilewright.load(repacked(saved[1], path, lambda manifest: manifest["builds"][0].pop("graphs")))


@pytest.mark.parametrize(
    "maker", ["os:system", "tilewright.passes.plugins:Path", "tilewright.ir.parser:parse"]
)
def test_a_stored_plan_makes_only_our_records(maker):
    with pytest.raises(ValueError, match="not a record"):
        native._decode(json.dumps({"makers": [maker], "rows": ["x", [0, 0]]}))


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_file_whole(saved, tmp_path, monkeypatch, failure):
    def fail(*_):
        raise failure

    path = tmp_path / "out.tw"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(zipfile.ZipFile, "writestr", fail)
    with pytest.raises(type(failure)):
        tilewright.load(saved[1]).save(path)
    assert [(x.name, x.read_bytes()) for x in tmp_path.iterdir()] == [("out.tw", b"earlier")]


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(4))

    def forward(self, x, y):
        self.total += x
        x.mul_(2)
        return self.total * y


def test_state_and_written_inputs_behave_as_in_eager(tmp_path):
    model = Counter()
    tilewright.compile(model, (torch.randn(4), torch.randn(4))).save(tmp_path / "state.tw")
    assert torch.equal(model.total, torch.ones(4))
    bundle, before = tilewright.load(tmp_path / "state.tw"), (tmp_path / "state.tw").read_bytes()
    for _ in range(2):
        ours, y = torch.randn(8), torch.randn(4)
        theirs = ours.clone()
        torch.testing.assert_close(bundle(ours[::2], y), model(theirs[::2], y))
        torch.testing.assert_close(ours, theirs)
    assert (tmp_path / "state.tw").read_bytes() == before


@pytest.mark.parametrize("step", [1, 2], ids=["in place", "through a copy"])
def test_autograd_sees_that_a_bundle_wrote_a_saved_tensor(step):
    bundle = tilewright.compile(Counter(), (torch.randn(4), torch.randn(4)))
    weight, x, y = torch.ones(4, requires_grad=True), torch.randn(8)[::step][:4], torch.randn(4)
    of_written, of_read = (weight * x).sum(), (weight * y).sum()
    bundle(x, y)
    of_read.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        of_written.backward()
    with torch.inference_mode():
        bundle(torch.randn(4), y)


def test_state_that_a_device_holds_is_restored_by_the_check_and_is_saved(monkeypatch):
    def on_another_device(placement, name):
        return placement._weights.setdefault(name, placement.contents.weights[name].clone())

    monkeypatch.setattr(Placement, "weight", on_another_device)
    model, y = Counter(), torch.randn(3, 4)
    bundle = tilewright.compile(model, (torch.randn(4), y), dynamic={"y": {0: "n"}})
    for _ in range(2):
        torch.testing.assert_close(bundle(torch.ones(4), y), model(torch.ones(4), y))
        bundle = pickle.loads(pickle.dumps(bundle))


@pytest.mark.parametrize(
    ("model", "flag"),
    [
        (nn.Conv1d(8, 8, 3), "cudnn_tf32"),
        (nn.Conv1d(8, 8, 1), "cudnn_tf32"),
        (nn.Linear(16, 8), "tf32"),
        (nn.Softmax(1), None),
    ],
)
def test_the_check_allows_for_tf32_only_under_the_flag_for_what_the_graph_holds(model, flag, monkeypatch):
    seen, checker = [], verify._Checker
    monkeypatch.setattr(verify, "_Checker", lambda *given: seen.append(given) or checker(*given))
    tilewright.compile(model, torch.randn(2, 8, 16))
    (*given, gpu), (build,) = seen[0], seen[0][0].contents.manifest["builds"]
    assert (gpu, build["check"]["tolerance"]) == (None, 1e-4)
    for name in ("tf32", "cudnn_tf32"):
        check = checker(*given, gpu_machine("cuda:90", **{name: True})).check
        assert check.tolerance == (1e-2 if name == flag else 1e-4)


def test_what_tracing_assumed_of_sizes_is_checked():
    def halves(x):
        if x.shape[0] == 1:
            return x + 1
        return x[: x.shape[0] // 2] * 2 if x.shape[0] % 3 == 0 else x

    with pytest.warns(BundleWarning, match="n is fixed at 4"):
        tilewright.compile(lambda x: x * 2 if x.shape[0] == 4 else x, torch.randn(4), dynamic={"x": {0: "n"}})
    with pytest.warns(BundleWarning, match="refuses n = 1"):
        bundle = tilewright.compile(halves, torch.randn(4), dynamic={"x": {0: "n"}})
    assert torch.equal(bundle(torch.arange(5.0)), torch.arange(5.0))
    for size in (1, 6):
        with pytest.raises(InputError, match=f"n is {size}, but the graph needs"):
            bundle(torch.randn(size))


def test_an_exported_program_keeps_its_ranges_and_derived_sizes():
    class Shifted(nn.Module):
        def forward(self, x, *, y):
            return {"sum": x + y[1:]}

    n = torch.export.Dim("n", max=6)
    shapes = {"x": {0: n}, "y": {0: n + 1}}
    exported = torch.export.export(Shifted(), (torch.ones(3),), {"y": torch.ones(4)}, dynamic_shapes=shapes)
    file = io.BytesIO()
    torch.export.save(exported.run_decompositions({}), file)
    bundle = tilewright.compile(torch.export.load(file))
    x, y = torch.randn(5), torch.randn(6)
    torch.testing.assert_close(bundle(x, y=y), {"sum": x + y[1:]})
    with pytest.raises(InputError, match="expected"):
        bundle(x, y=x)
    with pytest.raises(InputError, match="at most"):
        bundle(torch.ones(7), y=torch.ones(8))


def test_a_wrong_result_is_never_returned(monkeypatch):
    def off_by_a_little(program):
        *others, last = program.steps
        return dataclasses.replace(
            program, steps=(*others, dataclasses.replace(last, value=last.value * 1.001))
        )

    monkeypatch.setattr(plugins, "_entries", {})
    tilewright.register_pass(off_by_a_little)
    with pytest.raises(CheckError, match=r"relative error of 0\.001 against eager"):
        tilewright.compile(torch.tanh, torch.randn(9))


def test_a_random_result_is_said_to_be_unchecked():
    with pytest.warns(BundleWarning, match="random"):
        tilewright.compile(nn.Dropout(0.5), torch.randn(99))


def test_control_flow_on_values_is_refused_with_the_line():
    with pytest.raises(ModelError, match=r"test_bundles.py, line \d+.*torch.where"):
        tilewright.compile(lambda x: x if x.sum() > 0 else -x, torch.ones(3))


def test_quantised_weights_are_stored_only_packed():
    model = nn.Linear(256, 64, bias=False)
    original, x = model.weight.detach().clone(), torch.randn(3, 256)
    bundle = tilewright.compile(model, x, weights="int4g32")
    assert sum(x.nbytes for x in bundle.contents.weights.values()) <= 256 * 64 * 5 / 8
    assert torch.equal(model.weight, original)
    rounded = tilewright.dequantize(tilewright.quantize(original, "int4g32"))
    torch.testing.assert_close(bundle(x), x @ rounded.T)


def test_a_tangent_is_refused_and_not_dropped():
    bundle, forward_ad = tilewright.compile(lambda x: 2 * x, torch.ones(3)), torch.autograd.forward_ad
    with forward_ad.dual_level():
        assert bundle(torch.ones(3)).sum() == 6
        with pytest.raises(InputError, match="forward-mode tangent"):
            bundle(forward_ad.make_dual(torch.ones(3), torch.ones(3)))
