"""`tilewright explain`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

from tilewright.cli.common import NO_VALUE, JsonFlag, Result, flag, guarded
from tilewright.cli.flags import Flags, ModelOrBundle, subject_of, with_flags
from tilewright.cli.progress import stage
from tilewright.support.files import check_output, write_file


@guarded
@with_flags
def command(
    file: ModelOrBundle,
    flags: Flags,
    html: Annotated[
        str | None, flag("Time the kernels and write a page. By default, NAME.html.", "[PAGE]")
    ] = None,
    output: Annotated[Path | None, flag("The same as --html PAGE.", "PAGE", "--output", "-o")] = None,
    as_json: JsonFlag = False,
) -> Result:
    """Show a model's kernels, and why each value between them is in memory.

    The page has the fused graph, a roofline, the time of each kernel, refused fusions, formats, the tuning curve,
    and each kernel's source beside your lines. It is one file, and needs no network.

    \b
    Examples:
      tilewright explain model.py
      tilewright explain sentence-transformers/all-MiniLM-L6-v2 --html minilm.html
      tilewright explain model.pt2 --target cuda:90 --json
    """
    path = output or (Path(html) if html and html != NO_VALUE else None)
    if path:
        check_output(path, file)
    subject, profile = subject_of(file, flags)
    data = json.loads(profile.report.to_json())
    if not (path or html):
        return Result(data, str(profile.report))

    from tilewright.bench.page import page_of

    path = path or Path(f"{Path(subject.bundle.contents.manifest['name']).name}.html")
    with stage("Measuring the peaks and each kernel"):
        profile.measure(subject.leaves(profile.engine.device))
    write_file(path, page_of(profile))
    return Result(data | {"html": str(path)}, f"Wrote {path}")
