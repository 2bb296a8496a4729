"""Collects what a bundle carries of a Hugging Face model."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import transformers

from tilewright.bundle.format.archive import Contents
from tilewright.bundle.original import FOLDER
from tilewright.models.exported import first_line

_PROCESSOR_FILES = ("tokenizer*", "vocab.*", "*processor_config.json", "*.model")


def carry(module: Any, contents: Contents) -> list[str]:
    """Adds the module's configuration and its processor to a bundle. Returns notes on what it could not add."""
    # A user's subclass generates as its base does.
    kind = next(x for x in type(module).__mro__ if x.__module__.startswith("transformers."))
    name = (type(module) if kind is transformers.PreTrainedModel else kind).__name__
    entry, notes = {"class": name, "dtype": str(module.dtype).removeprefix("torch.")}, []
    with tempfile.TemporaryDirectory() as folder:
        try:
            if (processor := _processor(module)) is not None:
                processor.save_pretrained(folder)
                is_tokenizer = isinstance(processor, transformers.PreTrainedTokenizerBase)
                entry["processor"] = "AutoTokenizer" if is_tokenizer else "AutoProcessor"
        except Exception as error:
            notes.append(f"the bundle has no tokenizer or processor: {first_line(error)}")
        module.config.to_json_file(Path(folder, "config.json"))
        if module.can_generate() and module.generation_config:
            module.generation_config.to_json_file(Path(folder, "generation_config.json"))
        contents.files |= {
            FOLDER + x.name: x.read_bytes() for x in sorted(Path(folder).iterdir()) if x.is_file()
        }
    contents.manifest["pretrained"] = entry
    return notes


def _processor(module: Any) -> Any:
    if not (location := module.name_or_path):
        return None
    if (path := Path(location)).is_file():
        return transformers.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
    if path.is_dir() and not any(next(path.glob(pattern), None) for pattern in _PROCESSOR_FILES):
        return None
    takes_only_text = module.main_input_name == "input_ids" and not module.config.sub_configs
    kind = transformers.AutoTokenizer if takes_only_text else transformers.AutoProcessor
    return kind.from_pretrained(location, trust_remote_code=False)
