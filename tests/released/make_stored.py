"""Made the files in `stored/`, when `tilewright` was the first release (commit fe67ab2). They never change.

    python tests/released/make_stored.py CHECKOUT_OF_THAT_RELEASE

It takes real timings, on an x86 machine. The tests import the programs and the listing from here.
"""

import contextlib
import dataclasses
import enum
import importlib
import inspect
import io
import itertools
import json
import lzma
import os
import re
import sys
import tempfile
import typing
from pathlib import Path

import numpy as np
import torch
import typer

import tilewright
from tilewright.cli import application, main
from tilewright.options import MODES, Options, parse_options

STORED = Path(__file__).with_name("stored")
SEARCH = {"target": "cpu:avx2", "library": False, "tune": "search", "budget": 90}
OPTION_VALUES = [
    *({"tune": x} for x in ("predict", "search")),
    *({"target": x} for x in ("cpu", "cpu:avx2", "cpu:avx512", "cpu:neon", "cpu:apple", "interpreter")),
    *({"target": x} for x in ("cuda", "cuda:90", "hip", "hip:gfx942")),
    *(
        {"weights": x}
        for x in ("int8", "int4g32sym", "int3t", "ternary", "nf4", "e4m3", "bfp6", "bf16", "fp16")
    ),
    *(
        {"weights": x}
        for x in ("mxfp4", "mxfp6", "mxfp8", "mxint8", "nvfp4", "nvint4", {"*": "int8", "a": None})
    ),
    *({"weights": "int8", "activations": x, "hadamard": True} for x in ("int8", "fp8")),
    *({"weights": "auto", name: 4.5} for name in ("weight_bits", "weight_error")),
]


def searched(x, weight):
    return (x @ weight).relu()


def block(x, ids, table):
    """Attention, a gather, a scatter, a scan and a call of ATen."""
    x = x + table[ids]
    attended = (x @ x.T).softmax(-1) @ x
    return table.index_add(0, ids, attended.cumsum(-1)), attended.sort().values


def block_inputs(rows):
    return torch.randn(rows, 8), torch.randint(5, (rows,)), torch.randn(5, 8)


def explained():
    torch._dynamo.reset()
    layer = torch.nn.Linear(32, 2)
    with torch.no_grad():
        return tilewright.explain(lambda x: layer(x).sort().values, torch.ones(1, 32), weights="int8")


def interface(import_paths):
    """What callers may rely on, each fact as a line; and the arguments that they must give."""
    bundle = tilewright.compile(lambda x: x + 1, torch.ones(1))
    objects = {f"tilewright.{name}": getattr(tilewright, name) for name in tilewright.__all__}
    objects["bundle.save"] = bundle.save
    for path in import_paths:
        module, _, name = path.rpartition(".")
        objects[path] = getattr(importlib.import_module(module), name)
    offers = [*objects, *(f"mode {name} sets {x}" for name, mode in MODES.items() for x in mode.items())]
    offers += [f"option {x.name} = {x.default!r}" for x in dataclasses.fields(Options)]
    offers += [f"Quantized.{x}" for x in dir(tilewright.quantize(torch.ones(2), "int8")) if x[0] != "_"]
    requires = []
    for name, value in objects.items():
        if inspect.isclass(value) and name != "tilewright.Quantized":  # the IR's classes may change
            continue
        for place, x in enumerate(inspect.signature(value).parameters.values()):
            if x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD):
                offers.append(f"{name} takes {x.kind.description} arguments")
                continue
            offers += [f"{name} takes {x.name} in place {place}"] * (x.kind != x.KEYWORD_ONLY)
            offers += [f"{name} takes {x.name} by name"] * (x.kind != x.POSITIONAL_ONLY)
            if x.default is x.empty:
                requires.append(f"{name}: {x.name}")
            else:
                offers.append(f"{name} has {x.name} = {x.default!r}")
    for name, command in _commands("tilewright", typer.main.get_command(application())):
        offers.append(name)
        arguments = [x for x in command.params if x.param_type_name == "argument"]
        for x in command.params:
            is_flag = getattr(x, "is_flag", False)
            spellings = [f"argument {arguments.index(x)}"] if x in arguments else x.opts + x.secondary_opts
            offers += [f"{name} {spelling}{'' if is_flag else ' VALUE'}" for spelling in spellings]
            offers += [f"{name} {spellings[0]} repeats"] * (x.multiple or x.nargs < 0)
            offers += [f"{name} {spellings[0]} {choice}" for choice in _choices(command, x.name)]
            requires += [f"{name}: {spellings[0]}"] * x.required
    return {"offers": sorted(offers), "requires": sorted(requires)}


def _commands(name, command):
    yield name, command
    for own, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {own}", subcommand)


def _choices(command, name):
    """The values of a parameter that is an enum. They come from its annotation, as Typer's classes change."""
    hint = typing.get_type_hints(inspect.unwrap(command.callback)).get(name) if command.callback else None
    return [
        x.value for kind in (hint, *typing.get_args(hint)) if isinstance(kind, enum.EnumType) for x in kind
    ]


def _run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*map(str, arguments)]) == 0
    return printed.getvalue()


def _store(name, content):
    content = (
        content.replace(f"{Path(__file__).parent}/", "").encode() if isinstance(content, str) else content
    )
    (STORED / name).write_bytes(lzma.compress(content) if name.endswith(".xz") else content)


def _search():
    torch._dynamo.reset()
    torch.compile(searched, backend="tilewright", options=SEARCH)(torch.ones(48, 64), torch.ones(64, 80))
    return json.loads(_run("db", "export", "--json"))


def _store_tuning(cache):
    # On a busy machine a search ends early, and the next one takes it up.
    while "unfinished" in _run("sweep", STORED / "sweep.toml", "--json"):
        pass
    while not all(row["run_budget"] for row in _search()):
        pass
    _store("tuning.db.xz", (cache / "tuning.db").read_bytes())
    _store("export.jsonl.xz", _run("db", "export"))
    _store("export.csv.xz", _run("db", "export", "--format", "csv"))
    _store("export.json.xz", _run("db", "export", "--json"))


def _store_model(cache):
    from tilewright.costmodel.records import write_records
    from tilewright.costmodel.training import grouped, read_corpus

    groups = [group[:12] for group in grouped(read_corpus())[::60]]
    write_records(STORED / "records.jsonl.xz", [record for group in groups for record in group])
    _run("train", STORED / "records.jsonl.xz", "--no-corpus", "--no-database")
    _store("cost-model.npz", (cache / "cost-model.npz").read_bytes())
    _store_predictions(groups)


def _store_predictions(groups):
    """With a correctly rounded `arcsinh`. NumPy's own differs between CPUs in a last bit, which trees can see."""
    from tilewright.costmodel.training import kernel_of
    from tilewright.passes.scheduling import space_of
    from tilewright.planning import cost_model

    predictions, arcsinh = [], np.arcsinh
    np.arcsinh = lambda x: arcsinh(x, dtype=np.float64).astype(x.dtype)
    for group in groups:
        kernel, machine = kernel_of(group[0].kernel), group[0].machine
        seconds = cost_model().seconds(kernel, machine, [x.schedule for x in group], group[0].cache)
        predictions.append({"default": space_of(kernel, machine).default, "seconds": seconds.tolist()})
    _store("predictions.json.xz", json.dumps(predictions))


def _store_gpu_model(cache):
    """Trains on made-up timings, in which two warps are three times as fast as four or eight."""
    from tilewright.costmodel.gpu import records, train

    lines = ["group,run,gpu,kernel,dtype,m,n,k,block_m,block_n,block_k,num_warps,num_stages,time_ms"]
    for group, (card, size) in enumerate(itertools.product(("A100", "H100"), (512, 1024, 2048))):
        for block, warps in itertools.product((32, 64), (2, 4, 8)):
            problem, config = f"matmul,fp16,{size},{size},{size}", f"{block},{block},32,{warps},3"
            lines.append(f"{group},{card},NVIDIA {card},{problem},{config},{1 if warps == 2 else 3}")
    (cache / "timings.csv").write_text("\n".join(lines) + "\n")
    records.write_compiled(cache / "compiles.xz", records.read_compiled(records.SHIPPED)[::60])
    assert "the learnt one" in train.train(cache, STORED / "gpu.npz", cache / "compiles.xz")


def _store_program():
    from tilewright.ir.printer import to_text

    def keep(program):
        _store("block.tile", to_text(program, origins=True))
        return program

    tilewright.register_pass(keep)
    tilewright.compile(block, block_inputs(6), dynamic={"x": {0: "rows"}, "ids": {0: "rows"}})


def _store_interface(checkout):
    docs = "".join(path.read_text() for path in (checkout / "README.md", *checkout.glob("docs/*.md")))
    imports = re.findall(r"^from (tilewright\.[\w.]+) import (.*)", docs, re.MULTILINE)
    paths = sorted({f"{module}.{name}" for module, names in imports for name in names.split(", ")})
    paths += ["tilewright.backend.backend", "tilewright.cli.main"]  # installed as entry points
    for options in OPTION_VALUES:
        parse_options(options)
    _store("interface.json", json.dumps({"imports": paths, **interface(paths)}, indent=0) + "\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_CACHE_DIR"] = folder
        _store_tuning(Path(folder))
        _store_interface(Path(sys.argv[1]))
        _store("explain.json.xz", explained().to_json())
        _store_model(Path(folder))
        _store_gpu_model(Path(folder))
        _store_program()
