"""What a bundle carries of its Hugging Face model: the class, the configuration, and the tokenizer or processor."""

from __future__ import annotations

import inspect
import tempfile
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tilewright.bundle.calls import call_as_original
from tilewright.bundle.format.archive import BundleError, Contents
from tilewright.support.forks import fork_safe_lock

if TYPE_CHECKING:
    from tilewright.bundle.bundle import Bundle

FOLDER = "pretrained/"  # of the files that transformers saved
CARRIED = ("config", "generation_config", "processor", "tokenizer")
# What pipelines and `generate`'s users ask of a model, which one with no weights can answer.
DELEGATED = (
    *("main_input_name", "input_modalities", "output_modalities", "base_model_prefix", "name_or_path"),
    *("get_encoder", "detect_language", "_prepare_generation_config"),
)


class NotCarried(BundleError, AttributeError):
    """The bundle lacks what was asked of it. `hasattr` takes that for a no."""


class Original:
    """Loads each part when it is first asked for, since importing transformers takes seconds."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._entry = contents, contents.manifest.get("pretrained") or {}
        self.class_name: str | None = self._entry.get("class")
        self._skeleton: Any = None
        self._lock = fork_safe_lock()

    def _load(self, kind: str, what: str, **settings: Any) -> Any:
        """What a class of transformers reads from the files."""
        name = self._contents.manifest["name"]
        if "pretrained" not in self._contents.manifest:
            raise NotCarried(
                f"an earlier release made the bundle {name}, so it has no {what}."
                " If its model is from Hugging Face, compile it again"
            )
        if not self.class_name or not kind:
            reason = (
                "its model had none that could be read" if self.class_name else "it is no Hugging Face model"
            )
            raise NotCarried(f"the bundle {name} has no {what}: {reason}")
        try:
            import transformers
        except ImportError:
            raise NotCarried(
                f"the {what} of {name} needs transformers: pip install 'tilewright[models]'"
            ) from None
        with tempfile.TemporaryDirectory() as folder:
            for member, content in self._contents.files.items():
                if member.startswith(FOLDER):
                    (Path(folder) / Path(member).name).write_bytes(content)
            try:
                return getattr(transformers, kind).from_pretrained(folder, **settings)
            except Exception as error:
                raise BundleError(f"transformers can't read the {what} of {name}: {error}") from error

    @cached_property
    def config(self) -> Any:
        config = self._load("AutoConfig", "configuration", trust_remote_code=False)
        config.name_or_path, config._attn_implementation = self._contents.manifest["name"], "eager"
        return config

    @cached_property
    def generation_config(self) -> Any:
        is_there = f"{FOLDER}generation_config.json" in self._contents.files
        settings = self._load("GenerationConfig" * is_there, "settings for generating")
        settings.cache_implementation = None
        return settings

    @cached_property
    def processor(self) -> Any:
        kind = self._entry.get("processor", "")
        return self._load(kind, "tokenizer or processor", trust_remote_code=False)

    @property
    def tokenizer(self) -> Any:
        if self._entry.get("processor") == "AutoProcessor" and hasattr(self.processor, "tokenizer"):
            return self.processor.tokenizer
        return (
            self.processor if self._entry.get("processor") == "AutoTokenizer" else self._load("", "tokenizer")
        )

    def skeleton(self, bundle: Bundle) -> Any:
        """A model of the original class with no weights, whose `forward` is the bundle."""
        with self._lock:
            self._skeleton = self._skeleton or self._built(bundle)
        # Transformers takes a model's device and type from its first parameter.
        self._skeleton.anchor = torch.nn.Parameter(torch.empty(0, device=bundle.device, dtype=bundle.dtype))
        self._skeleton.generation_config = getattr(bundle, "generation_config", None)
        return self._skeleton

    def generator(self, bundle: Bundle) -> Any:
        """The skeleton, if the bundle has what `generate` needs."""
        if not (bundle.config and bundle.has_cache):
            raise BundleError(
                f"the bundle {self._contents.manifest['name']} has no KV cache, so it can't generate. That takes a"
                " causal or encoder-decoder model, compiled with a dynamic batch and length"
            )
        return self.skeleton(bundle)

    def _built(self, bundle: Bundle) -> Any:
        config = bundle.config

        import transformers

        from tilewright.models.skeleton import skeleton

        kind = getattr(transformers, str(self.class_name), None)
        if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
            raise NotCarried(f"this transformers has no class {self.class_name}, whose code is needed here")
        model = skeleton(kind, config, bundle.dtype)
        _redirect(model, lambda *args, **kwargs: bundle(*args, **kwargs))
        if bundle.has_cache:
            from tilewright.bundle.token_masks import with_remembered_masks

            processors = model._get_logits_processor
            model._get_logits_processor = lambda *args, **kwargs: with_remembered_masks(
                processors(*args, **kwargs)
            )
        if "encoder" in bundle.functions:
            from transformers.modeling_outputs import BaseModelOutput

            def encode(*args: Any, **kwargs: Any) -> Any:
                return BaseModelOutput(call_as_original(bundle, args, kwargs, "encoder"))

            _redirect(model.get_encoder(), encode)
        return model


def _redirect(module: torch.nn.Module, forward: Any) -> None:
    """Gives a module another `forward` with the same signature, which tells `generate` what to pass."""
    forward.__signature__ = inspect.signature(module.forward)
    module.forward = forward
