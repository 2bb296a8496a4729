"""Results as JSON, and Markdown tables from that: `python benchmarks/results.py FILE` prints them again."""

from __future__ import annotations

import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
PACKAGES = ("tilewright", "torch", "llvmlite", "transformers")


def describe_machine(threads: int) -> dict[str, Any]:
    from tilewright.cpu.target import host

    cpu = platform.processor()
    with contextlib.suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return {
        "date": datetime.date.today().isoformat(),
        "cpu": f"{cpu} ({host().cpu}, {8 * host().vector_bytes}-bit vectors)",
        "cores": os.cpu_count(),
        "threads": threads,
        "system": platform.platform(),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in PACKAGES},
    }


def _cell(column: str, value: Any) -> str:
    if isinstance(value, dict):
        return f"{_number(value['ms'])} ms ± {value['spread'] / 2:.0%}"
    if column.startswith("against") and isinstance(value, float):
        return f"{value:.2f}x"
    return _number(value) if isinstance(value, float) else str(value)


def _number(value: float) -> str:
    if 0 < abs(value) < 1e-3:
        return f"{value:.1e}"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def section(name: str, result: dict[str, Any]) -> str:
    lines = [f"### {name}", "", result["about"], ""]
    if rows := result["rows"]:
        columns = list(dict.fromkeys(column for row in rows for column in row))
        cells = [[_cell(column, row.get(column, "")) for column in columns] for row in rows]
        lines += [f"| {' | '.join(line)} |" for line in (columns, ["---"] * len(columns), *cells)] + [""]
    return "\n".join(lines + [f"**Warning:** {warning}\n" for warning in result["warnings"]])


def heading(machine: dict[str, Any]) -> str:
    return ", ".join(f"{key}: {value}" for key, value in machine.items()) + "\n"


def save(path: Path, machine: dict[str, Any], results: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {"version": FORMAT_VERSION, "machine": machine, "benchmarks": results}
    path.write_text(json.dumps(content, indent=2) + "\n")


if __name__ == "__main__":
    saved = json.loads(Path(sys.argv[1]).read_text())
    print(heading(saved["machine"]), *(section(*item) for item in saved["benchmarks"].items()), sep="\n")
