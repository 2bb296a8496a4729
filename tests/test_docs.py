"""Runs the examples of each page, in order, in an empty folder.

`python` blocks share a namespace, the `tilewright` lines of `sh` blocks are run, and `tile` blocks are parsed. A block
with `title="NAME"` is written to that file instead. `<!-- not run: why -->` before a block leaves it out, and
`<!-- slow: why -->` leaves it to `make test-slow`.

The dumps in `walkthrough.md` are compared with the compiler's own. `EXPECTTEST_ACCEPT=1` rewrites them.
"""

import dataclasses
import json
import os
import re
import shlex
import shutil
import sys
import types
from pathlib import Path

import pytest
import torch

import tilewright
from tilewright.bench import peaks
from tilewright.capture.aot import trace
from tilewright.cli import main
from tilewright.driver.engines import engine_for
from tilewright.ir.parser import parse
from tilewright.ir.printer import to_text
from tilewright.passes import plugins
from tilewright.passes.debug import overrides
from tilewright.passes.lower import apply_schedule, space_of
from tilewright.passes.pipeline import PASSES, optimise
from tilewright.passes.plan.plan import make_plan

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SPEECH = Path("/usr/share/pocketsphinx/test/data/librivox")
BLOCK = re.compile(
    r'(?:<!-- (not run|slow): .*-->\n+)?^```(\w*)(?: title="(.+)")?\n((?s:.*?))^```$', re.MULTILINE
)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_examples(page, monkeypatch, wanted=""):
    """Runs the blocks with one mark, and returns their namespace."""
    monkeypatch.setattr(plugins, "_entries", {})
    monkeypatch.setattr(peaks, "WORKING_SETS", (1 << 15, 1 << 22))
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for mark, language, title, text in BLOCK.findall(page.read_text()):
        if mark != wanted:
            continue
        if title:
            Path(title).write_text(text)
        elif language == "python":
            exec(compile(text, page.name, "exec"), vars(module))
        elif language == "tile" or text.startswith("tilewright 1 "):
            parse(text)
        elif language == "sh":
            for line in re.findall(r"^tilewright (.*)", text.replace("\\\n", " "), re.MULTILINE):
                assert main(shlex.split(line, comments=True)) == 0, line
    return module


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page, monkeypatch)


@pytest.mark.slow
@pytest.mark.models
@pytest.mark.skipif(not SPEECH.exists(), reason="needs Debian's pocketsphinx-testdata")
def test_pretrained_bundles_run_the_examples_and_generate_eagers_tokens(tmp_path, monkeypatch, capsys):
    import soundfile
    import transformers
    from sklearn.datasets import load_sample_images

    monkeypatch.chdir(tmp_path)
    recordings = sorted(SPEECH.glob("*.wav"))[:2]
    shutil.copy(recordings[1], "speech.wav")
    shutil.copy(load_sample_images().filenames[1], "photo.jpg")
    run_examples(ROOT / "docs" / "getting-started.md", monkeypatch, "slow")
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("Paris", "Das Haus", "young man", "daisy"))

    texts = ["translate English to German: A compiler turns graphs into loops.", "Two cores share"]
    sounds = [soundfile.read(path, dtype="float32")[0] for path in recordings]
    for file, source, items, settings in (
        ("smol.tw", "HuggingFaceTB/SmolLM2-135M-Instruct", texts, {"padding": True, "padding_side": "left"}),
        ("t5.tw", "google/flan-t5-small", texts, {"padding": True}),
        ("whisper.tw", "openai/whisper-tiny", sounds, {"sampling_rate": 16000}),
    ):
        bundle = tilewright.load(file)
        model = getattr(transformers, type(bundle).__name__).from_pretrained(source, dtype=torch.float32)
        for batch in (items[:1], items):
            inputs = bundle.processor(batch, **settings, return_tensors="pt")
            got, want = (x.generate(**inputs, do_sample=False, max_new_tokens=24) for x in (bundle, model))
            assert torch.equal(got, want), source


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_design_lists_the_passes_in_order():
    section = (ROOT / "docs" / "design.md").read_text().split("\n## Passes\n")[1].split("\n#")[0]
    assert re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE) == [step.name for step in PASSES]


def captured(model, x):
    """The program of a model, and its frozen inputs."""
    found = []

    def keep(aten):
        program = aten.lower(strict=True).program
        found.extend([program, frozenset(program.inputs[position] for position in aten.static_inputs)])
        return aten.run_in_eager

    with torch.no_grad():
        torch.compile(model, backend=lambda *graph: trace(*graph, keep).run)(x)
    return found


def stages(program, frozen, target, **machine_fields):
    """The text after each pass, the default schedule and the source, for a model that is one kernel."""
    engine, texts = engine_for(torch.device("cpu"), target), {}
    machine = dataclasses.replace(engine.machine, **machine_fields)
    with overrides(dump=texts.__setitem__):
        graph = optimise(program, machine, frozen)
        (call,) = graph.steps
        lowered = apply_schedule(call.kernel, space_of(call.kernel, machine).default, machine)
    (launch,) = make_plan(dataclasses.replace(graph, prepare=()), {call.kernel: lowered}).launches
    schedule = json.dumps(dict(sorted(lowered.schedule.items()))) + "\n"
    return texts | {"kernel": to_text(call.kernel), "schedule": schedule, "source": engine.source(launch)}


def test_the_walkthrough_shows_real_dumps():
    page, example = ROOT / "docs" / "walkthrough.md", {}
    text = page.read_text()
    exec(BLOCK.search(text)[4], example)
    program, frozen = captured(example["model"], example["x"])
    cpu = stages(program, frozen, "cpu:avx2", threads=2, l1_bytes=32 << 10, l2_bytes=1 << 20)
    gpu = stages(program, frozen, "cuda:80")
    first_row = re.search(r"(?s)@llvm.prefetch.*?\n(.*?fmuladd.*?fmuladd.*?\n)", cpu["source"])[1]
    dumps = {
        "captured.tile": cpu["capture"],
        "fused.tile": cpu["fuse"],
        "frozen.tile": cpu["freeze"],
        "canonical.tile": cpu["kernel"],
        "cpu-schedule.json": cpu["schedule"],
        "tiled.tile": cpu["tile"],
        "nested.tile": cpu["nest"],
        "inner-loop.ll": first_row,
        "gpu-schedule.json": gpu["schedule"],
        "gpu.py": gpu["source"][gpu["source"].index("@triton.jit") :],
    }
    assert [title for _, _, title, _ in BLOCK.findall(text) if title] == list(dumps)
    current = BLOCK.sub(lambda x: f'```{x[2]} title="{x[3]}"\n{dumps[x[3]]}```' if x[3] else x[0], text)
    if os.environ.get("EXPECTTEST_ACCEPT"):
        page.write_text(current)
    else:
        assert text == current
