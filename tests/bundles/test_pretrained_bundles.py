"""Hugging Face models, with one small layer each."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import transformers

import tilewright
from tilewright.bundle.build import build
from tilewright.bundle.signature import InputError
from tilewright.models import open_model
from tilewright.models.model import ModelError
from tilewright.options import Options

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@torch.no_grad()
def test_a_causal_model_decodes_with_a_cache(tmp_path):
    config = transformers.LlamaConfig(
        **SMALL, vocab_size=128, num_key_value_heads=1, tie_word_embeddings=True
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(tmp_path / "llama")
    opened = open_model(tmp_path / "llama", sizes={"length": 9})
    build(opened, Options(freeze=True, strict=True), all_ranges=False).bundle.save(tmp_path / "llama.tw")
    bundle = tilewright.load(tmp_path / "llama.tw")

    ids = torch.randint(128, (2, 260))
    first = bundle(ids[:, :250])
    logits, cache = [first.logits], first.past_key_values
    for position in range(250, 260):  # past the cache's first capacity
        logits.append(bundle(input_ids=ids[:, position, None], past_key_values=cache).logits)
    torch.testing.assert_close(torch.cat(logits, 1), model(ids).logits)
    with pytest.raises(InputError, match=r"expected the shape \[2, 261\]"):
        bundle(ids[:, :1], torch.ones(2, 1, dtype=torch.int64), past_key_values=cache)
    with pytest.raises(IndexError):
        bundle(ids[:, :1] + 128, past_key_values=cache)
    assert cache.get_seq_length() == 260

    generate = runpy.run_path(Path(__file__).parents[2] / "examples/decode.py")["generate"]
    want = model.generate(ids[:1, :5], max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert list(generate(bundle, ids[:1, :5], 6, None)) == want[0, 5:].tolist()

    # The graphs share every weight, and rows of the tied table are looked up in its packed form.
    stored = sum(x.numel() for x in bundle.contents.weights.values())
    assert stored < 1.1 * sum(x.numel() for x in model.parameters())


WHISPER = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 20}
WHISPER |= {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("attention_heads", "ffn_dim")}


@pytest.mark.parametrize(
    ("kind", "settings", "shapes"),
    [
        ("BertModel", SMALL, dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (3, 128))),
        ("ViTForImageClassification", SMALL | {"image_size": 32}, {"pixel_values": (3, 3, 32, 32)}),
        ("Wav2Vec2ForCTC", SMALL | {"conv_dim": [4] * 7}, {"input_values": (3, 16000)}),
        (
            "WhisperForConditionalGeneration",
            WHISPER,
            {"input_features": (3, 80, 40), "decoder_input_ids": (3, 16)},
        ),
    ],
)
def test_text_vision_and_speech_models_get_example_inputs(tmp_path, kind, settings, shapes):
    model_class = getattr(transformers, kind)
    model_class(model_class.config_class(**settings)).save_pretrained(tmp_path)
    model = open_model(tmp_path, sizes={"batch": 3})
    assert {name: x.shape for name, x in model.tensors.items()} == shapes
    assert model.module(**model.example()[1])[0].isfinite().all()


def test_a_config_that_does_not_match_the_checkpoint_is_reported(tmp_path):
    transformers.BertModel(transformers.BertConfig(**SMALL, vocab_size=16)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())

    def open_with(**changes):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        open_model(tmp_path)

    with pytest.warns(UserWarning, match="unknown class 'bertformaskedlm', so it is loaded as BertModel"):
        open_with(architectures=["bertformaskedlm"])
    with pytest.warns(UserWarning, match="not trained: classifier.bias, classifier.weight$"):
        open_with(architectures=["BertForSequenceClassification"])
    with pytest.raises(ModelError, match=r"vocab_size.*int.*str"):
        open_with(vocab_size="16")


def test_code_in_a_repository_is_not_run(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ModelError, match="--trust-remote-code"):
        open_model(tmp_path)
    assert not (tmp_path / "ran").exists()


@torch.no_grad()
def test_a_causal_model_takes_narrow_tokens_and_an_unset_use_cache():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, vocab_size=128)).eval()
    ids = torch.randint(128, (2, 9), dtype=torch.int32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tilewright.bundle.writer._other_keys", lambda _: ())
        bundles = [tilewright.compile(model, {"input_ids": ids, **x}) for x in ({}, {"use_cache": None})]
    for bundle in bundles:
        torch.testing.assert_close(bundle(input_ids=ids).logits, model(ids).logits)


@torch.no_grad()
def test_an_encoder_decoder_with_inputs_of_an_unknown_kind_gets_a_plain_bundle():
    sizes = {key: size for key, size in WHISPER.items() if key != "max_source_positions"}
    config = transformers.Speech2TextConfig(**sizes, vocab_size=64, conv_channels=8)
    model = transformers.Speech2TextForConditionalGeneration(config).eval()
    inputs = {"input_features": torch.randn(1, 16, 80), "decoder_input_ids": torch.randint(3, 64, (1, 5))}
    torch.testing.assert_close(tilewright.compile(model, inputs)(**inputs).logits, model(**inputs).logits)
