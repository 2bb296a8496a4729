"""The race's tables, from saved rows."""

import importlib
from pathlib import Path

import pytest

MACHINE = {"date": "2030-01-01", "cpu": "some"}


@pytest.fixture
def results(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    return importlib.import_module("results")


def raced(workload, **times):
    row = {
        name.replace("_", " "): {"ms": float(ms), "spread": 0.02, "least ms": 1.0}
        for name, ms in times.items()
    }
    row |= {"workload": workload, "Inductor": {"skipped": "there is no C++ compiler"}}
    return {"about": "", "warnings": [], "rows": [row]}


def test_workloads_add_up_in_one_file_and_losses_show(results, tmp_path):
    path = tmp_path / "results.json"
    for result in (
        raced("first", eager=9, tilewright_freeze=9),
        raced("second", eager=8, OpenVINO=2, tilewright_freeze=4),
        raced("first", eager=16, tilewright_freeze=2),
    ):
        results.save(path, MACHINE, "race", result, keep_rows=True)
    text = results.tables("race", results.load(path)["benchmarks"]["race"])
    assert "| first | 16 ms ± 1% | skipped | not run | 2 ms ± 1% |" in text
    assert "| first | eager | 8.00x | 50% |" in text
    assert "| second | OpenVINO | 0.50x | 25% |" in text
    assert "| geometric mean |  | 2.00x |" in text and "| lowest |  | 0.50x |" in text

    results.save(path, MACHINE | {"cpu": "other"}, "race", raced("third", eager=1), keep_rows=True)
    assert len(results.load(path)["benchmarks"]["race"]["rows"]) == 1


def test_a_page_keeps_all_but_the_table(results, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- table a -->\n<!-- end -->\nkept\n<!-- table b -->\nold\n<!-- end -->\n")
    results.update_page(page, {"a": {"rows": [{"x": 1}]}})
    assert page.read_text().count("| x |") == 1
    assert page.read_text().endswith("kept\n<!-- table b -->\nold\n<!-- end -->\n")
