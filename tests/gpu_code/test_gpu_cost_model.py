"""The GPU's schedule space, its cost model and `rank_matmul`."""

import csv
import functools
import itertools
import json
import random

import numpy as np
import pytest
import torch

from tilewright.costmodel import rank_matmul
from tilewright.costmodel.forest import Forest
from tilewright.costmodel.gpu import model as gpu_model
from tilewright.costmodel.gpu import train
from tilewright.costmodel.gpu.records import SHIPPED, read_compiled, write_compiled
from tilewright.costmodel.gpu.reference_kernels import TIMING_COLUMNS, attention_kernel, matmul_kernel
from tilewright.costmodel.gpu.timings import holds_gpu_data, read_races
from tilewright.costmodel.model import load_model
from tilewright.costmodel.records import RecordError
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import dense_tensor, load
from tilewright.ir.index import Axis
from tilewright.ir.parser import parse
from tilewright.ir.printer import to_text
from tilewright.ir.program import Definition, Kernel
from tilewright.passes.gpu.mma import sharing
from tilewright.passes.gpu.space import gpu_space
from tilewright.passes.target.gpus import GPUS, gpu_named
from tilewright.passes.target.machine import gpu_machine

parsed = functools.cache(parse)


def config(m, n, k, warps=4, stages=3, **others):
    return {"block_m": m, "block_n": n, "block_k": k, "num_warps": warps, "num_stages": stages, **others}


SMALL, LARGE, SPILLING = config(32, 32, 32), config(128, 128, 32, group_m=8), config(256, 256, 32, warps=4)


@pytest.mark.parametrize("dtype", [torch.float16, "bf16"])
def test_large_tiles_win_on_large_products_and_small_ones_on_small(dtype):
    ranked = rank_matmul(4096, 4096, 4096, dtype, [SPILLING, SMALL, LARGE], "cuda:80")
    assert ranked[0] is LARGE and len(ranked) == 3
    assert rank_matmul(128, 128, 1024, dtype, iter([SPILLING, LARGE, SMALL]), "cuda:80") == [
        SMALL,
        LARGE,
        SPILLING,
    ]


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.float8_e4m3fn], ids=str)
def test_what_can_not_run_comes_last(target, dtype):
    impossible = [
        config(256, 256, 256, stages=5),
        config(48, 64, 32),
        config(64, 64, 8),
        config(64, 64, 32, warps=64),
    ]
    assert rank_matmul(1000, 1000, 1000, dtype, [*impossible, SMALL], target) == [SMALL, *impossible]
    assert rank_matmul(1, 1, 1, dtype, [], target) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"m": 0}, "m must be a positive integer"),
        ({"k": 1.5}, "k must be a positive integer"),
        ({"dtype": torch.float64}, "unknown dtype"),
        ({"target": "H100"}, "not a GPU target"),
        ({"configs": [{"BLOCK_M": 64}]}, "a config is a dict of block_m"),
        ({"configs": [config(64, "64", 32)]}, "block_n must be a positive integer"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        rank_matmul(
            **{"m": 8, "n": 8, "k": 8, "dtype": "fp16", "configs": [SMALL], "target": "cuda:90"} | change
        )


@pytest.mark.parametrize("target", [*GPUS, "cuda:75", "cuda:120", "hip:gfx1100"])
def test_the_best_schedule_is_legal_and_is_not_expected_to_spill(target):
    machine = gpu_machine(target)
    for kernel in (
        matmul_kernel(4096, 4096, 4096, DType.bf16, True),
        attention_kernel(32, 4096, 128, DType.f16),
    ):
        chosen = gpu_model.best(kernel, machine)
        assert gpu_space(kernel, machine).is_legal(chosen)
        assert gpu_model.usage(kernel, machine, [chosen])[0].spills == 0


def test_a_long_product_with_few_results_is_split():
    assert (
        gpu_model.best(matmul_kernel(16, 64, 1 << 16, DType.bf16, True), gpu_machine("cuda:90"))["split"] > 4
    )


@pytest.mark.parametrize("target", ["cuda:80", "cuda:90"])
def test_deep_pipelines_win_where_few_tasks_wait_for_memory(target):
    """Each core has one task at most, so only its own loads in flight can hide the latency."""
    by_depth = [config(64, 64, 64, stages=stages) for stages in (2, 3, 4, 5)]
    assert rank_matmul(64, 4096, 8192, "bf16", by_depth, target) == by_depth[::-1]
    assert gpu_model.best(matmul_kernel(64, 4096, 8192, DType.bf16, True), gpu_machine(target))["stages"] >= 4


def test_stages_lose_where_they_leave_room_for_one_task_only():
    two_tasks, one_task = (config(128, 128, 64, stages=stages) for stages in (3, 4))
    assert rank_matmul(8192, 4096, 512, "bf16", [one_task, two_tasks], "cuda:90")[0] is two_tasks


@pytest.mark.parametrize(("target", "least"), [("cuda:80", 128 * 64), ("cuda:90", 128 * 128)])
def test_long_attention_gets_large_tiles(target, least):
    """On an H100 they fit only with two stages."""
    chosen = gpu_model.best(attention_kernel(32, 2048, 128, DType.f16), gpu_machine(target))
    assert chosen["block_m"] * chosen["block_n"] >= least and chosen["warps"] == 8


@pytest.fixture(scope="module")
def records():
    return read_compiled(SHIPPED)


def test_no_legal_schedule_has_outgrown_its_gpu(records):
    tight = [r for r in records if r.shared > gpu_named(r.target).shared_per_block]
    assert not any(
        gpu_space(parsed(r.kernel), gpu_machine(r.target, tf32=r.tf32)).is_legal(r.schedule) for r in tight
    )


def test_the_shipped_model_still_fits_the_features(records):
    """A change of the tile programs or of the features needs new records, or at least new training."""
    sample = random.Random(0).sample([r for r in records if "sum(k" in r.kernel], 60)
    usages = [
        gpu_model.usage(parsed(r.kernel), gpu_machine(r.target, tf32=r.tf32), [r.schedule])[0] for r in sample
    ]
    assert (
        np.median([abs(got.registers / r.registers - 1) for got, r in zip(usages, sample, strict=True)]) < 0.1
    )


def test_the_buffers_of_a_plain_matmul_are_known_to_the_kibibyte(records):
    plain = to_text(matmul_kernel(4096, 4096, 4096, DType.bf16, True))
    known = [r for r in records if r.kernel == plain and r.shared > 64 << 10]
    assert {r.target for r in known} >= {"cuda:80", "cuda:90"}
    for r in known:
        (got,) = gpu_model.usage(parsed(plain), gpu_machine(r.target), [r.schedule])
        assert abs(got.shared - r.shared) <= 1024, r


def doubling(size):
    i = Axis("i", size)
    x, out = (dense_tensor(name, DType.f32, [size]) for name in ("x", "out"))
    return Kernel((Definition(out, (i,), (i,), load(x, [i]) * 2.0),))


def write_own_timings(folder, seconds_of):
    """Writes what gpu-day would for a kernel with no product, at several sizes and under several schedules."""
    machine, columns = gpu_machine("cuda:90"), [*TIMING_COLUMNS, "ir", "schedule"]
    with (folder / "timings.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        for kernel in (doubling(1 << power) for power in range(16, 26)):
            space = gpu_space(kernel, machine)
            for block, warps in itertools.product((512, 1024, 2048), (4, 8, 16)):
                schedule = {**space.default, "block_i": block, "warps": warps}
                estimate = gpu_model.seconds(kernel, machine, [schedule])[0]
                row = {"run": "a day", "group": kernel.axes[0].extent, "gpu": "H100", "kernel": "pointwise"}
                row |= {"ir": to_text(kernel), "schedule": json.dumps(schedule)}
                writer.writerow(row | {"time_ms": 1e3 * seconds_of(schedule, estimate)})


def test_training_learns_from_our_own_kernels_and_corrects_only_their_kind(tmp_path, records):
    write_own_timings(tmp_path, lambda schedule, estimate: estimate * (0.5 if schedule["warps"] == 8 else 1))
    write_compiled(few := tmp_path / "few.xz", records[:20])
    write_compiled(tmp_path / "compiles.xz", records[20:30])
    report = train.train(tmp_path, tmp_path / "gpu.npz", few)
    assert "from 30 compiles" in report and "cuda:90 plain, 10 groups: trees kept" in report
    forests, unseen = load_model(tmp_path / "cost-model.npz").gpu_forests, doubling(3 << 20)
    assert gpu_model.best(unseen, gpu_machine("cuda:90"))["warps"] == 4
    assert gpu_model.best(unseen, gpu_machine("cuda:90"), forests)["warps"] == 8
    assert gpu_model.best(unseen, gpu_machine("cuda:80"), forests)["warps"] == 4


def test_trees_that_do_not_beat_the_default_are_dropped(tmp_path):
    write_own_timings(tmp_path, lambda x, _: 1e-5 * (1 + (x["block_i"] != 1024) + (x["warps"] != 4)))
    forests, lines = train.useful_rankings(read_races(tmp_path, gpu_model.shipped()))
    assert not forests and "trees dropped" in lines[0]


@pytest.mark.parametrize(
    ("old", "new"), [('""warps"": 16', '""warps"": 3'), ('""warps""', '""wraps""'), ("extern", "outside")]
)
def test_a_damaged_row_of_our_own_is_named(tmp_path, old, new):
    write_own_timings(tmp_path, lambda schedule, estimate: estimate)
    (path := tmp_path / "timings.csv").write_text(path.read_text().replace(old, new))
    with pytest.raises(RecordError, match=r"timings\.csv: group 65536"):
        read_races(tmp_path, gpu_model.shipped())


def test_timings_that_are_not_utf8_are_named_and_other_files_are_left_alone(tmp_path):
    (tmp_path / "notes.csv").write_bytes("caf\xe9,th\xe9".encode("latin-1"))
    assert not holds_gpu_data(tmp_path)
    (tmp_path / "timings.csv").write_bytes(f"{','.join(TIMING_COLUMNS)}\ncaf\xe9".encode("latin-1"))
    with pytest.raises(RecordError, match=r"timings\.csv is not comma-separated UTF-8"):
        read_races(tmp_path, gpu_model.shipped())


def test_an_older_models_one_correction_applies_to_all_kernels():
    """It knows neither today's features nor the names of today's forests."""
    doubles_above_four_warps = Forest(
        ("warps",), np.zeros((1, 1), int), np.full((1, 1), 8.0), np.log([[1.0, 2.0]])
    )
    older, machine = {**gpu_model.shipped(), "ranking": doubles_above_four_warps}, gpu_machine("cuda:80")
    for kernel in (doubling(1 << 20), matmul_kernel(512, 512, 512, DType.f16, True)):
        schedules = [{**gpu_space(kernel, machine).default, "warps": warps} for warps in (4, 8)]
        ratios = gpu_model.seconds(kernel, machine, schedules, older) / gpu_model.seconds(
            kernel, machine, schedules
        )
        assert ratios == pytest.approx([1, 2])


def test_a_folder_without_usable_timings_is_named(tmp_path):
    header = "group,run,gpu,kernel,dtype,m,n,k,block_m,block_n,block_k,num_warps,num_stages,time_ms"
    rows = [f"0,mine,NVIDIA A100,matmul,fp16,64,64,64,{block},32,32,4,2,0.{block}" for block in (16, 32)]
    assert not holds_gpu_data(tmp_path)
    (tmp_path / "Times.CSV").write_text("\ufeff" + "\r\n".join([header, *rows]))
    (race,) = read_races(tmp_path, gpu_model.shipped())
    assert holds_gpu_data(tmp_path) and race.score([2, 1]) == 0.5
    (tmp_path / "Times.CSV").write_text("\n".join([header, rows[0], rows[1].replace("0.32", "fast")]))
    with pytest.raises(RecordError, match=r"Times\.CSV: group 0"):
        read_races(tmp_path, gpu_model.shipped())


@pytest.mark.parametrize("heads", range(2, 12))
def test_codes_share_a_word_by_the_least_divisor_of_their_axis(heads):
    k = Axis("k", 192 * heads)
    words = dense_tensor("words", DType.u32, [24 * heads])
    assert sharing(load(words, [k // 8 % 8 + 8 * heads * (k // 64 % 3) + 8 * (k // 192)])) == 8
