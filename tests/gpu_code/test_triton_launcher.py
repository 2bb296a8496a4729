"""Launches of several parts, and the source that is written."""

import ast
import contextlib
import dataclasses
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tilewright.triton.offline import compile_for

SCALE = """
symbol n in [0, 100000] hint 64
parameter x: f32[n] parameter y: f32[n] parameter n
grid b < (n + 511) // 512 {
  lane i < min(512, n - 512 * b) width 512
  store i { y[512 * b + i] = x[512 * b + i] * 2.0 }
}"""
COUNT = (
    "parameter x: i64[6] grid a < 2, b < 3 { store { x[3 * a + b] = quot(i64(10 * a + b), x[3 * a + b]) } }"
)


def test_source_reads_as_if_written_by_hand(interpreter):
    launcher = interpreter.launcher(SCALE, name="scale", comment="aten.mul at model.py:3")
    assert launcher.source.split("\n\n\n")[1].splitlines() == [
        "# aten.mul at model.py:3",
        "@triton.jit",
        "def scale(x_ptr, y_ptr, n: tl.int32):",
        "    b = tl.program_id(0)",
        "    i = tl.arange(0, 512)",
        "    i_mask = i < n - 512 * b",
        "    x = tl.load(x_ptr + 512 * b + i, mask=i_mask, other=0)",
        "    tl.store(y_ptr + 512 * b + i, x * 2.0, mask=i_mask)",
    ]
    assert list(interpreter.folder.iterdir()) == [launcher.path]
    assert launcher.path.read_text() == launcher.source and not launcher.can_fault
    assert "ld.global.v4" in compile_for(launcher, "cuda:90").asm["ptx"]


def test_parts_of_any_size_share_one_launch(harness):
    sizes = [700, 0, 1, 513, 0]
    sources = [COUNT, SCALE, SCALE, COUNT, SCALE, SCALE, SCALE]
    scaled = iter([([torch.randn(n), torch.zeros(n)], [n]) for n in sizes])
    arguments = [next(scaled) if s is SCALE else ([torch.ones(6, dtype=torch.int64)], []) for s in sources]
    launcher = harness.launcher(*sources)
    for source, tensors in zip(sources, harness.launch(launcher, arguments), strict=True):
        assert tensors[-1].tolist() == (
            (tensors[0] * 2).tolist() if source is SCALE else [0, 1, 2, 10, 11, 12]
        )
    assert launcher.can_fault
    assert compile_for(launcher, "cuda:90").asm["cubin"] and compile_for(launcher, "hip:gfx942").asm["hsaco"]


def test_equal_parts_share_their_code(harness):
    program = harness.program(SCALE)
    launcher = harness.launcher(*(dataclasses.replace(program, name=f"part{n}") for n in range(200)))
    results = harness.launch(launcher, [([torch.randn(n), torch.zeros(n)], [n]) for n in range(200)])
    assert all(torch.equal(y, x * 2) for x, y in results)
    assert compile_for(launcher, "cuda:90").asm["ttir"].count("tt.load") == 1


def test_only_the_data_pointer_of_a_tensor_counts(harness):
    memory = torch.arange(8.0, device=harness.device)
    status = torch.zeros(1, dtype=torch.int32, device=harness.device)
    harness.launcher(SCALE)([([memory[1:2], memory.view(torch.uint8)[16:]], [3])], status)
    assert memory.tolist() == [0, 1, 2, 3, 2, 4, 6, 7]


def test_text_from_users_stays_text(harness):
    source = r"""
    symbol @"tl" in [0, 9] hint 4
    parameter @"x {0}\n\"": f32[4] parameter @"\u00e9": f32[4] parameter status: f32[4] parameter @"tl"
    grid @"for" < 1 {
      lane @"range" < @"tl" width 4
      var @"import os": f32[@"range"]  var task: f32[]
      for @"1" < 2 { @"import os" = @"x {0}\n\""[@"range"]  task = 1.0
        store @"range" { @"\u00e9"[@"range"] = max(@"import os", task) } }
    }"""
    comment = "coding: rot13\rraise SystemExit\x00\u2028def f(): \ud800 \\"
    launcher = harness.launcher(source, name="../def {}", comment=comment)
    assert launcher.path.parent == harness.folder
    assert {type(node) for node in ast.parse(launcher.path.read_bytes()).body} == {
        ast.Import,
        ast.FunctionDef,
    }
    x = torch.randn(4) + 1
    ((_, got, _),) = harness.launch(launcher, [([x, torch.zeros(4), torch.zeros(4)], [4])])
    assert torch.equal(got, x.clamp(min=1))
    assert compile_for(launcher, "cuda:90").asm["cubin"]


def test_an_unwritable_folder_stops_nothing(interpreter, tmp_path):
    (tmp_path / "file").touch()
    interpreter.folder = tmp_path / "file" / "kernels"
    assert compile_for(interpreter.check(SCALE, [torch.randn(5), torch.zeros(5)], [5]), "cuda:90").asm[
        "cubin"
    ]


def test_an_unknown_target_is_named(interpreter):
    with pytest.raises(ValueError, match="'metal' is not a GPU target"):
        compile_for(interpreter.launcher(SCALE), "metal")


def test_triton_and_lark_are_imported_only_when_used():
    code = "import sys, tilewright.triton.offline, tilewright.ir.parser\n"
    code += "print({'triton', 'lark'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("target", [("cuda", 90, 32), ("hip", "gfx942", 64)], ids=lambda target: target[0])
def test_a_launch_reaches_the_driver(interpreter, monkeypatch, target):
    """Triton binds, specialises and compiles for real; only the device is a mock."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    device = mock.MagicMock()
    device.get_current_target.return_value = GPUTarget(*target)
    device.get_current_device.return_value = 0
    device.utils.get_device_properties.return_value = {"max_shared_mem": 65536}
    device.utils.load_binary.return_value = (None, object(), 32, 0, 1024)  # no module to unload later
    monkeypatch.setattr(driver, "_active", device)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.version, "hip", "7.0" if target[0] == "hip" else None)
    interpreter.device = "cuda"
    launcher = interpreter.launcher(SCALE.replace("100000", "inf"))
    x, y, status = torch.zeros(600), torch.zeros(2400, dtype=torch.uint8), torch.zeros(1, dtype=torch.int32)
    for size in (0, 1, 600):
        launcher([([x, y], [size])], status)

    one, many = (call.args for call in device.launcher_cls.return_value.call_args_list)
    assert (one[:3], many[:3]) == ((1, 1, 1), (2, 1, 1))
    assert many[3] is device.get_current_stream.return_value
    assert [many[-3].data_ptr(), many[-2].data_ptr(), many[-1]] == [x.data_ptr(), y.data_ptr(), 600]
    for call in device.launcher_cls.call_args_list:
        assert list(call.args[0].signature.values()) == ["*fp32", "*fp32", "i64"]
