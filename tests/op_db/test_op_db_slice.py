"""A seeded slice of `op_db`. The runner forks, so it gets a process that has started no threads."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

PARTS = 48


def test_a_slice_of_op_db_matches_eager(tmp_path):
    log, table = tmp_path / "log.jsonl", tmp_path / "ops.md"
    command = [sys.executable, Path(__file__).with_name("run_op_db.py"), "--slice", "40", "--samples", "2"]
    options = ["--dtypes", "float32", "bfloat16", "int64", "--log", log, "--table", table]
    finished = subprocess.run(command + options, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert sum(record["status"] == "native" for record in records) >= 24
    assert all(f"`{record['op']}`" in table.read_text() for record in records)


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(PARTS))
def test_a_sample_of_each_entry_matches_eager_on_a_gpu(part):
    from op_db_compare import check_op
    from torch.testing._internal.common_methods_invocations import op_db

    failures = {}
    for number, op in list(enumerate(op_db))[part::PARTS]:
        dtype = (torch.float32, torch.bfloat16, torch.int64)[number // PARTS % 3]
        dtype = dtype if dtype in op.supported_dtypes("cuda") else torch.float32
        # Those of the jiterator are compiled by torch, at length.
        if dtype in op.supported_dtypes("cuda") and not op.name.startswith("jiterator"):
            status, detail = check_op(op, dtype, samples=1, seed=number, device="cuda")
            failures |= {f"{op.full_name} {dtype}": detail} if status == "failing" else {}
    assert not failures, json.dumps(failures, indent=1)
