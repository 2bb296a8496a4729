"""A seeded slice of `op_db`. The runner forks, so it gets a process that has started no threads."""

import json
import subprocess
import sys
from pathlib import Path


def test_a_slice_of_op_db_matches_eager(tmp_path):
    log, table = tmp_path / "log.jsonl", tmp_path / "ops.md"
    command = [sys.executable, Path(__file__).with_name("run_op_db.py"), "--slice", "40", "--samples", "2"]
    options = ["--dtypes", "float32", "bfloat16", "int64", "--log", log, "--table", table]
    finished = subprocess.run(command + options, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert sum(record["status"] == "native" for record in records) >= 24
    assert all(f"`{record['op']}`" in table.read_text() for record in records)
