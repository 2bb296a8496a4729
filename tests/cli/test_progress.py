import time

from tilewright.cli import progress
from tilewright.support.progress import counted, progress_log


def test_a_pipe_is_told_how_far_a_stage_is(monkeypatch, capsys):
    monkeypatch.setattr(progress, "PIPE_SECONDS", 0.01)
    seen = ""
    with progress.stage("Compiling"):
        for number in counted("kernel", [1, 2]):
            deadline = time.monotonic() + 30
            while f"s: kernel {number} of 2" not in (seen := seen + capsys.readouterr().err):
                assert time.monotonic() < deadline
                time.sleep(0.01)
    assert seen.startswith("Compiling ...\n")
    assert not progress_log.handlers and progress_log.propagate
