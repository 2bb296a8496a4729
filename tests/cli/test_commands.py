"""The commands, as someone at a shell uses them."""

import dataclasses
import importlib
import json
import math
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
import pytest
import safetensors.numpy
import torch
import typer

import tilewright
from tilewright.bench import page, peaks, profile, race
from tilewright.cli import application, main
from tilewright.cli.flags import Flags
from tilewright.models import check_kind
from tilewright.options import Options
from tilewright.passes import plugins

MODEL = """\
import torch


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = torch.nn.Linear(width, 16)

    def forward(self, x, shift):
        y = self.layer(x).relu()  # <b>café</b>
        return y.softmax(0) + shift


def get_inputs():
    print("stray output")
    return [torch.randn(8, 32), torch.randn(16)]


def get_init_inputs():
    return [32]
"""
TILE = """\
tilewright 1 program
symbol n in [1, inf] hint 9
input x: f32[n]
def y: f32[n] for i < n {
  y[i] = x[i] + where(i >= 1, x[i - 1 when i >= 1], 0.0)
}
return y
"""


@dataclasses.dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(MODEL, encoding="utf-8")
    Path("pairs.tile").write_text(TILE)

    def run(*arguments, code=0):
        capfd.readouterr()
        outcome = Outcome(main([part for text in arguments for part in _split(text)]), *capfd.readouterr())
        assert outcome.code == code, outcome.err
        assert "Traceback" not in outcome.err
        assert outcome.err.lower().count("error: ") >= bool(code)
        return outcome

    return run


def _split(text):
    return [str(text)] if isinstance(text, Path) else text.split()


@pytest.fixture
def quick_timings(monkeypatch):
    monkeypatch.setattr(race, "BURST_SECONDS", 0.001)
    monkeypatch.setattr(race, "ROUNDS", 3)
    monkeypatch.setattr(profile, "MAX_CALLS", 4)
    monkeypatch.setattr(peaks, "WORKING_SETS", (1 << 15, 1 << 22))
    monkeypatch.setattr(peaks, "_BYTES_PER_TRY", 1 << 22)
    monkeypatch.setattr(peaks, "_STEPS_PER_TRY", 1 << 14)


def eager():
    torch.manual_seed(0)
    return runpy.run_path("model.py")["Model"](32).requires_grad_(False)


@pytest.mark.parametrize("command", ["", *typer.main.get_command(application()).commands])
def test_help_has_examples(run, command):
    assert "Examples:" in run(command, "--help").out


def test_every_option_of_the_backend_has_a_flag():
    assert {x.name for x in dataclasses.fields(Options)} <= {x.name for x in dataclasses.fields(Flags)}


def test_compile_and_run_with_each_kind_of_tensor_file(run):
    outcome = run("compile model.py --strict --no-library --json")
    summary = json.loads(outcome.out)
    assert "stray output" in outcome.err
    assert summary["files"] == {"model.tw": Path("model.tw").stat().st_size}
    assert summary["targets"][0]["check"]["error"] < 1e-6

    x, shift = np.float32(np.random.randn(8, 32)), np.float32(np.random.randn(16))
    want = eager()(torch.tensor(x), torch.tensor(shift)).numpy()
    np.save("x.npy", np.asfortranarray(x.astype(">f4")))
    np.save("shift.npy", shift)
    np.savez("both.npz", shift=shift, x=x)
    safetensors.numpy.save_file({"x": x, "shift": shift}, "both.SAFETENSORS")
    run("run model.tw shift=shift.npy x.npy -o a.npy")
    run("run model.tw both.npz -o b.safetensors")
    run("run model.tw --input both.SAFETENSORS -o c.NPZ")
    for got in (
        np.load("a.npy"),
        safetensors.numpy.load_file("b.safetensors")["output"],
        np.load("c.NPZ")["output"],
    ):
        np.testing.assert_allclose(got, want, atol=1e-6)

    assert "x: expected f32[8, 32]" in run("run model.tw shift.npy x.npy", code=1).err
    np.save("objects.npy", np.array([{}]))
    Path("cut.npz").write_bytes(Path("both.npz").read_bytes()[:300])
    for name in ("objects.npy", "cut.npz"):
        assert f"{name} is not a whole" in run("run model.tw", name, code=1).err
    run("run model.tw both.npz -o out.csv", code=2)


def test_run_converts_its_inputs_unless_an_integer_would_change(run):
    def pick(x, ids, mask):
        return x[ids] * mask

    x, ids, mask = np.random.randn(5), np.int32([4, 0, 2]), np.int64([1, 0, 1])
    tilewright.compile(pick, (torch.randn(5), torch.tensor([1, 2, 3]), torch.ones(3, dtype=bool))).save(
        "pick.tw"
    )
    np.savez("x.npz", features=x)
    np.save("ids.npy", ids)
    safetensors.numpy.save_file({"mask": mask}, "mask.safetensors")
    run("run pick.tw mask.safetensors x.npz ids.npy -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), np.float32(pick(x, ids, mask)))
    np.savez("all.npz", x=np.uint16([7, 1, 2, 3, 60000]), ids=np.float64(ids), mask=np.float16(mask))
    run("run pick.tw all.npz -o y.npy")
    assert np.load("y.npy").tolist() == [60000, 0, 2]

    for name, values, message in [
        ("mask", np.int64([1, 2, 0]), "mask: expected bool, which can't hold the value 2 at [1]"),
        ("ids", np.float32([0, 1, 2.5]), "value 2.5"),
        ("ids", np.float32([0, 1, np.nan]), "value nan"),
        ("ids", np.uint64([0, 1, 2**64 - 1]), f"value {2**64 - 1}"),
        ("x", np.int64([0, 1, 2, 3, 2**60 + 1]), f"value {2**60 + 1}"),
        ("x", np.complex64(x), "x: expected a tensor f32"),
        ("extra", x, "extra is not an input"),
    ]:
        np.savez("all.npz", **{"x": x, "ids": ids, "mask": mask, name: values})
        assert message in run("run pick.tw all.npz", code=1).err


NEIGHBOURLY = """\
import torch
from kernels import SCALE

class Model(torch.nn.Module):
    def forward(self, x):
        from shifts.table import SHIFT
        return x * SCALE + SHIFT

def get_inputs():
    return [torch.ones(3)]
"""


def test_a_model_imports_the_files_beside_it_and_nobody_else_does(run, monkeypatch):
    files = {"installed/kernels.py": "SCALE = 0", "installed/shifts.py": "", "installed/ours.py": ""}
    for number in (1, 2):
        files |= {f"{number}/m.py": NEIGHBOURLY, f"{number}/kernels.py": f"SCALE = {number}"}
        files |= {f"{number}/shifts/__init__.py": "", f"{number}/shifts/table.py": f"SHIFT = {10 * number}"}
        files[f"{number}/ours.py"] = files[f"{number}/types.py"] = "raise SystemExit"
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.syspath_prepend("installed")
    monkeypatch.delitem(sys.modules, "kernels", raising=False)
    installed = importlib.import_module("kernels")
    try:
        for number in (1, 2):
            run(f"compile {number}/m.py")
            assert tilewright.load("m.tw")(torch.ones(3))[0] == 11 * number
        assert sys.modules["kernels"] is installed
        importlib.import_module("ours")
    finally:
        for name in ("kernels", "shifts", "shifts.table", "ours"):
            sys.modules.pop(name, None)


def test_too_many_steps_are_refused_before_parsing_and_before_torch(run):
    steps = "".join(
        f'def y{n}: f32[] {{ y{n}[] = x[] }} # def\ncall z{n}: opaque = "a.def"()\n' for n in range(10_000)
    )
    Path("most.tile").write_text(f"tilewright 1 program input def'2: f32[] input x: f32[]\n{steps}return x")
    assert check_kind("most.tile")[0] == "tile"
    Path("long.tile").write_text(
        f"tilewright 1 program input x: f32[]\n{steps}def y: f32[] {{ y[] = x[] }} return y"
    )
    script = "import sys; sys.modules['torch'] = sys.modules['lark'] = None; import tilewright.__main__"
    result = subprocess.run(
        [sys.executable, "-c", script, "compile", "long.tile"], capture_output=True, text=True
    )
    assert result.stderr == "error: long.tile: it has 20001 steps; the limit is 20000\n"


def test_a_named_model_takes_described_inputs(run):
    run("compile model.py:Model --input shift=f32[16] --input x=f32[batch,32] --size batch=3 -o out")
    x, shift = torch.randn(11, 32), torch.randn(16)
    torch.testing.assert_close(tilewright.load("out")(x, shift), eager()(x, shift))


def test_an_exported_file_with_an_upper_case_name(run):
    x, shift = torch.randn(8, 32), torch.randn(16)
    torch.export.save(torch.export.export(eager(), (x, shift)), "model.pt2")
    Path("model.pt2").rename("MODEL.PT2")
    run("compile MODEL.PT2")
    torch.testing.assert_close(tilewright.load("MODEL.tw")(shift=shift, x=x), eager()(x, shift))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("Mein Modell é.PY", MODEL), ("Mein Kern é.TILE", TILE)])
def test_files_as_people_save_them(run, name, text, encoding):
    Path(name).write_bytes(text.replace("    ", "\t").replace("\n", "\r\n").encode(encoding))
    assert "checked against" in run("compile", Path(name), "-o", Path("a folder/ö.tw")).out


def test_paired_targets_and_what_could_not_be_checked(run):
    other = "cpu:neon" if "x86" in llvm.get_process_triple() else "cpu:avx2"
    outcome = run(f"compile model.py -t cpu -t cuda:90 -t {other} --no-library --json")
    checks = {x["target"]: x["check"] for x in json.loads(outcome.out)["targets"]}
    assert all(check["error"] < 1e-5 for check in checks.values())
    assert checks["cpu"]["unchecked"] == []
    assert "was not run" in checks[other]["unchecked"][0]
    assert torch.cuda.is_available() or "not run or timed on such a GPU" in checks["cuda:90"]["unchecked"][0]


def test_emitted_triton_needs_only_torch_and_triton(run):
    run("compile model.py --input x=f32[batch,32] --input shift=f32[16] --emit triton -o kernels.py")
    x, shift = torch.randn(5, 32), torch.randn(16)
    torch.save((x, shift, eager()(x, shift)), "case.pt")
    script = """if True:
        import sys, torch
        sys.modules["tilewright"] = sys.modules["safetensors"] = None
        import kernels
        x, shift, want = torch.load("case.pt")
        torch.testing.assert_close(kernels.forward(x, shift=shift), want)
        kernels.forward(x, x)
    """
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "ValueError: shift: expected torch.float32[16]" in result.stderr, result.stderr


def test_other_sources(run):
    run("compile model.py --emit llvm --emit asm --emit ir -o sources")
    module = llvm.parse_assembly(Path("sources/model_cpu.ll").read_text())
    module.verify()
    functions = [
        x.name for x in module.functions if not x.is_declaration and x.linkage == llvm.Linkage.external
    ]
    assert functions
    assert all(f"{name}:" in Path("sources/model_cpu.s").read_text() for name in functions)
    assert "reference evaluator" in run("compile sources/model.tile").out


def test_steering_and_plugins(run, monkeypatch):
    monkeypatch.setattr(plugins, "_entries", {})
    Path("plugin.py").write_text("import tilewright\ntilewright.register_pass(lambda p: p, name='mine')")
    run("compile model.py --plugin plugin.py --dump-ir dumps --disable-pass simplify")
    names = [path.stem.partition("-")[2] for path in Path("dumps").iterdir()]
    assert "mine" in names
    assert "simplify" not in names
    assert "tilewright 1 kernel" in run("compile --dump-ir pairs.tile").err
    run("explain model.py --schedule unroll=999", code=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compile", "FILE"),
        ("compile model.py --target tpu", "cuda:90"),
        ("compile model.py --tune fast", "'search'"),
        ("compile model.py --weights int99", "int99"),
        ("compile model.py --input x=f32[", "x=f32[batch,3,224,224]"),
        ("compile model.py --input x=f31[2]", "not a type"),
        ("compile model.py --size rows=3", "not a dynamic dimension"),
        ("compile model.py --emit triton --target cpu", "needs a GPU target"),
        ("compile model.py --disable-pass nothing", "simplify"),
        ("compile pairs.tile --input x=f32[3]", "its own inputs"),
        ("bench pairs.tile -t cpu -t cpu:avx2", "one target"),
    ],
)
def test_wrong_use_exits_with_2(run, arguments, message):
    assert message in run(arguments, code=2).err


def tile(old, new):
    assert old in TILE
    return TILE.replace(old, new)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.pt2", None, "No such file"),
        ("empty.py", "", "is empty"),
        ("blank.tile", " \n", "is empty"),
        ("cut.pt2", b"PK\3\4 and no more", "truncated"),
        ("weights.pt", {"w": torch.ones(2)}, "state dict.*torch.export.save"),
        ("renamed.pt2", {"w": torch.ones(2)}, "state dict"),
        ("model.onnx", b"\x08\x07", "ONNX.*torch.export.save"),
        ("notes.txt", "hello", "not a .pt2, .py or .tile"),
        ("syntax.py", "x = (1,\ny = = 2)", "line 2"),
        ("raises.py", "\nimport not_installed", "line 2: ModuleNotFoundError"),
        ("exits.py", "raise SystemExit(0)", "SystemExit"),
        ("nothing.py", "x = 1", "does not define Model"),
        ("shapes.py", MODEL.replace("(8, 32)", "(8, 31)"), r"shapes.py, line 10"),
        ("typo.tile", tile("x[i] +", "z[i] +"), r"line 5, column 10: z is not defined\n.*\n {11}\^"),
        ("outside.tile", tile(" when i >= 1", ""), "line 4.* x may be indexed out of bounds"),
        ("some_sizes.tile", tile("x[i] +", "x[3] +"), "out of bounds"),
        ("some_data.tile", tile("when i >= 1", "when x[i] > 9.0"), "out of bounds"),
        ("scatter.tile", tile("y[i] =", "y[i + 1] ="), "y may be indexed out of bounds"),
        ("negative.tile", tile("[1, inf]", "[-4, inf]"), "may be negative"),
        ("huge.tile", tile("hint 9", "hint 99999999999"), "the limit is"),
        ("deep.tile", tile("x[i] +", "(" * 200 + "x[i]" + ")" * 200 + " +"), "nested more than 100"),
        ("call.tile", tile("return y", 'call o: opaque = "aten.__class__.mro"() return y'), "is not an op"),
        ("large.py", "#" * (17 << 20), "larger than 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) and re.fullmatch(r"\w+\.\w+", value) else "",
)
def test_bad_input_gets_one_message_and_leaves_the_output_whole(run, name, content, message):
    if isinstance(content, dict):
        torch.save(content, name)
    elif content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    Path("out.tw").write_text("earlier")
    outcome = run("compile", name, "-o out.tw --json", code=1)
    assert re.search(message, json.loads(outcome.out)["error"])
    assert len(re.findall("^error: ", outcome.err, re.MULTILINE)) == 1
    assert Path("out.tw").read_text() == "earlier"


@pytest.mark.parametrize("output", ["model.py", ".", os.devnull, "model.py/inside"])
def test_only_an_ordinary_file_is_replaced(run, output):
    assert "Opening" not in run("compile model.py -o", output, code=1).err
    assert Path("model.py").read_text(encoding="utf-8") == MODEL


def test_ctrl_c_gives_one_line(run):
    Path("slow.py").write_text("import time\nopen('started', 'w')\ntime.sleep(99)")
    # On a slow machine, a line of progress would come while torch is imported.
    script = "import runpy, tilewright.cli.progress as progress; progress.PIPE_SECONDS = 999; "
    script += "runpy.run_module('tilewright', run_name='__main__')"
    command = [sys.executable, "-c", script, "compile", "slow.py"]
    process = subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not Path("started").exists() and process.poll() is None:
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1].splitlines()[1:] == ["error: interrupted"]
    assert process.returncode == 1


def test_a_cache_that_cannot_be_written_only_costs_time(run, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(Path("model.py/cache").absolute()))
    run("compile model.py")
    report = json.loads(run("doctor --json").out)
    assert not report["cache"]["writable"]
    assert any("TILEWRIGHT_CACHE_DIR" in line for line in report["advice"])
    assert report["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert "cpu" in report["cpu"]["targets"]
    assert "self-test" in run("doctor").out


def test_bench_figures_agree_with_each_other(run, quick_timings):
    data = json.loads(run("bench model.py --no-inductor --json").out)
    ours, peer = (data["race"][name]["seconds"] for name in ("tilewright", "eager"))
    assert data["gap_closed"] == pytest.approx((peer - ours) / (peer - data["bound_seconds"]))
    assert data["bound_seconds"] > 0
    assert sum(x["flops"] for x in data["kernels"]) >= 2 * 8 * 32 * 16
    for kernel in data["kernels"]:
        assert kernel["flops_per_second"] == pytest.approx(kernel["flops"] / kernel["seconds"])
        assert kernel["share_of_bound"] > 0
    run("compile pairs.tile")
    assert "Speed-of-light bound" in run("bench pairs.tw").out


def test_explain(run, quick_timings):
    assert "self.layer(x).relu()" in run("explain model.py").out
    run("explain model.py --html --target cuda:90 --no-library")
    assert "@triton.jit" in Path("model.html").read_text(encoding="utf-8")
    run("compile model.py --weights layer=int8")
    run("explain model.tw --html page.html")
    text = Path("page.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;café" in text
    assert "layer.weight" in text
    assert not re.search(r"<script|src=|href=\"[^#]|url\(", text)


@pytest.mark.filterwarnings("ignore:the Triton code compiles")
def test_a_kernel_after_a_library_call_has_its_own_figures():
    def model(x, weight):
        return (x @ weight).softmax(-1)

    inputs = torch.randn(64, 512), torch.randn(512, 1024)
    bundle = tilewright.compile(model, inputs, target="cuda:90")
    call, kernel = profile.Profile(bundle, bundle.contents.manifest["builds"][0]).steps
    assert (call.kind, kernel.kind) == ("vendor", "kernel")
    assert kernel.flops < call.flops
    assert "@triton.jit" in kernel.source


def test_the_page_draws_a_search(run, quick_timings, monkeypatch):
    trials = [SimpleNamespace(seconds=seconds) for seconds in (4.0, math.inf, 2.0, 3.0)]
    entries = [SimpleNamespace(study=SimpleNamespace(id="a"), trial=trial) for trial in trials]
    monkeypatch.setattr(page, "trials_of", lambda *_: entries)
    run("explain pairs.tile --html")
    (curve,) = re.findall(r'<polyline points="([^"]*)" stroke="#', Path("pairs.html").read_text())
    heights = [float(point.split(",")[1]) for point in curve.split()]
    assert heights[0] == heights[4] > heights[5] == heights[-1]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(run, quick_timings):
    run("explain model.py --html")
    # The test's own script measures what the browser has laid out.
    probe = """<script>document.title = JSON.stringify({
        sections: [...document.querySelectorAll("section")].filter(x => x.offsetHeight > 40).map(x => x.id),
        dots: [...document.querySelectorAll("#roofline circle")].filter(x => x.getBoundingClientRect().width).length,
        broken: [...document.querySelectorAll("a")].filter(x => !document.querySelector(x.getAttribute("href"))).length,
        overflow: document.documentElement.scrollWidth > innerWidth})</script>"""
    text = Path("model.html").read_text(encoding="utf-8")
    Path("probe.html").write_text(re.sub("<meta http-equiv.*>", "", text) + probe, encoding="utf-8")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [
        "chromium",
        "--headless",
        "--no-sandbox",
        *offline,
        f"--user-data-dir={Path('profile').absolute()}",
    ]
    shown = subprocess.check_output(
        [*command, "--dump-dom", Path("probe.html").absolute().as_uri()], text=True
    )
    found = json.loads(re.search("<title>(.*?)</title>", shown)[1])
    assert found["sections"] == ["graph", "roofline", "times", "fusions", "formats", "tuning", "sources"]
    assert found["dots"] > 0
    assert not found["broken"]
    assert not found["overflow"]
