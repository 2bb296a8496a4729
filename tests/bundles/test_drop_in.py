"""Bundles of small Hugging Face models, in the places of their originals."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from support import relative_error

import tilewright
from tilewright.bundle import writer
from tilewright.cli import main

pytestmark = pytest.mark.models

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SENTENCES = ["A compiler turns graphs into loops.", "Tiles.", "Two cores share one cache."]
GREEDY = {"do_sample": False, "max_new_tokens": 7}
STRATEGIES = {
    "greedy": GREEDY,
    "no cache": GREEDY | {"use_cache": False},
    "sampling": {"do_sample": True, "top_k": 20, "max_new_tokens": 7, "num_return_sequences": 2},
    "beams": GREEDY | {"num_beams": 3, "num_return_sequences": 2},
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Gives a model with random weights and a real processor, and its bundle as a file and loaded."""
    made = {}

    def get(make, source):
        if make not in made:
            torch.manual_seed(0)
            folder, model = tmp_path_factory.mktemp("model"), make().eval()
            model.save_pretrained(folder)
            transformers.AutoProcessor.from_pretrained(source).save_pretrained(folder)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(writer, "_other_keys", lambda _: ())  # other tests cover further ranges
                tilewright.compile(folder).save(path := folder / "model.tw")
            made[make] = model, tilewright.load(path), str(path)
        return made[make]

    return lambda pair: get(*pair)


def _llama():
    sizes = SMALL | {"num_key_value_heads": 1, "num_hidden_layers": 2, "vocab_size": 49152}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, initializer_range=0.3, pad_token_id=2)
    )


def _t5():
    sizes = {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    }
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, initializer_factor=2.0))


def _whisper():
    sizes = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.3}
    sizes |= {f"{side}_ffn_dim": 16 for side in ("encoder", "decoder")}
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig.from_pretrained("openai/whisper-tiny", **sizes)
    )
    model.generation_config = transformers.GenerationConfig.from_pretrained("openai/whisper-tiny")
    return model


LLAMA, T5 = (_llama, "HuggingFaceTB/SmolLM2-135M-Instruct"), (_t5, "google/flan-t5-small")
WHISPER = (_whisper, "openai/whisper-tiny")
BERT = (
    lambda: transformers.BertModel(transformers.BertConfig(**SMALL)),
    "sentence-transformers/all-MiniLM-L6-v2",
)
VIT = (
    lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(**SMALL, id2label=dict(enumerate("abcd")))
    ),
    "google/vit-base-patch16-224",
)


def padded_batch(bundle):
    side = "right" if bundle.config.is_encoder_decoder else "left"
    return bundle.tokenizer(SENTENCES, padding=True, padding_side=side, return_tensors="pt")


def assert_same_tokens(model, bundle, inputs, settings):
    results = []
    for x in (model, bundle):
        torch.manual_seed(1)
        results.append(x.generate(**inputs, **settings))
    assert torch.equal(*results) and results[0].unique().numel() > 3


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", [LLAMA, T5])
def test_generate_gives_the_originals_tokens_for_a_padded_batch(compiled, kind, strategy):
    model, bundle, _ = compiled(kind)
    assert_same_tokens(model, bundle, padded_batch(bundle), STRATEGIES[strategy])


def test_generate_stops_streams_and_goes_on_from_a_cache(compiled, capsys):
    model, bundle, _ = compiled(LLAMA)
    inputs = bundle.tokenizer(SENTENCES[0], return_tensors="pt")
    want, length = model.generate(**inputs, **GREEDY), inputs.input_ids.shape[1]
    streamer = transformers.TextStreamer(bundle.tokenizer, skip_prompt=True)
    got = bundle.generate(**inputs, **GREEDY, eos_token_id=int(want[0, -3]), streamer=streamer)
    assert torch.equal(got, want[:, :-2])
    assert capsys.readouterr().out == bundle.tokenizer.decode(got[0, length:]) + "\n"
    first, second, third = want[0, length : length + 3].tolist()
    for forbidding in (
        *({"eos_token_id": third, "min_new_tokens": least} for least in (2, 3)),
        *({"eos_token_id": third, "min_length": length + least} for least in (2, 3)),
        *(
            {"suppress_tokens": [second]},
            {"begin_suppress_tokens": [first]},
            {"begin_suppress_tokens": [second]},
        ),
    ):
        assert_same_tokens(model, bundle, inputs, GREEDY | forbidding)

    for cache in (transformers.DynamicCache(), None):
        cache = bundle(inputs.input_ids[:, :3], past_key_values=cache).past_key_values
        for _ in range(2):
            assert torch.equal(
                bundle.generate(**inputs, **GREEDY, past_key_values=copy.deepcopy(cache)), want
            )
    assert torch.equal(bundle.generate(**inputs, **GREEDY, cache_implementation="static"), want)
    assert torch.equal(pickle.loads(pickle.dumps(bundle)).generate(**inputs, **GREEDY), want)
    repeated = inputs.input_ids.repeat(1, 2)
    assert_same_tokens(model, bundle, {"input_ids": repeated}, GREEDY | {"prompt_lookup_num_tokens": 3})
    with pytest.raises(ValueError, match="what an earlier call of this bundle returned"):
        bundle(inputs.input_ids, past_key_values=model(**inputs).past_key_values)


@torch.no_grad()
def test_only_the_logits_that_are_asked_for_are_computed(compiled):
    (model, bundle, _), ids = compiled(LLAMA), torch.randint(999, (2, 9))
    for kept in (0, 1, 3, 20, torch.tensor([4, 0])):
        got, want = (x(ids, logits_to_keep=kept, return_dict=True).logits for x in (bundle, model))
        assert got.shape == want.shape and relative_error(got, want) < 1e-5
    tensors = json.loads(bundle.contents.files["ir/cpu/last/graph.json"])["tensors"]
    assert not any("length" in str(shape) and "49152" in str(shape) for _, _, shape, _ in tensors)


def test_text_pipelines_and_the_command_give_the_originals_answer(compiled, capsys):
    model, bundle, path = compiled(LLAMA)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    got, want = (
        transformers.pipeline("text-generation", model=x, tokenizer=bundle.tokenizer)(chat, **GREEDY)
        for x in (bundle, model)
    )
    assert got == want
    capsys.readouterr()
    assert main(["run", path, "--prompt", chat[0]["content"], "--max-tokens", "7"]) == 0
    text, _, summary = capsys.readouterr().out.rpartition("\n\n")
    assert text.strip() == want[0]["generated_text"][-1]["content"].strip()
    assert summary.startswith("7 tokens, ") and summary.endswith("tokens/s\n")


@torch.no_grad()
def test_an_encoder_decoder_is_called_as_it_was_and_answers_a_prompt(compiled, capsys):
    model, bundle, path = compiled(T5)
    (ids, mask), decoded = padded_batch(bundle).values(), torch.randint(999, (3, 5))
    got, want = bundle(ids, mask, decoded), model(ids, mask, decoded)
    assert list(got) == ["logits", "encoder_last_hidden_state"]
    assert all(relative_error(got[name], want[name]) < 1e-5 for name in got)
    with pytest.raises(ValueError, match="must be a batch of 2"):
        bundle(ids, mask, decoded[:2])
    with pytest.raises(ValueError, match="attention_mask: expected the shape"):
        bundle(attention_mask=mask[:, 1:], decoder_input_ids=decoded, encoder_outputs=[got[1]])
    assert main(["run", path, "--prompt", SENTENCES[0], "--max-tokens", "7", "--json"]) == 0
    tokens = model.generate(ids[:1], **GREEDY)[0]
    assert json.loads(capsys.readouterr().out)["text"] == bundle.tokenizer.decode(
        tokens, skip_special_tokens=True
    )


def test_whisper_transcribes_by_generate_by_a_pipeline_and_by_the_command(compiled, tmp_path, capsys):
    model, bundle, path = compiled(WHISPER)
    sounds = [
        np.sin(np.arange(count) * pitch).astype(np.float32) for count, pitch in ((9000, 0.1), (16000, 0.4))
    ]
    inputs = bundle.processor(sounds, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
    for settings in (GREEDY, GREEDY | {"num_beams": 2, "language": "de"}):
        assert_same_tokens(model, bundle, inputs, settings | {"no_repeat_ngram_size": 1})
    results = [x.generate(**inputs, **GREEDY, return_dict_in_generate=True) for x in (bundle, model)]
    assert torch.equal(*(x["sequences"] for x in results))

    parts = {"tokenizer": bundle.tokenizer, "feature_extractor": bundle.processor.feature_extractor}
    got, want = (
        transformers.pipeline("automatic-speech-recognition", model=x, **parts)(
            sounds[0], generate_kwargs=GREEDY | {"num_beams": 1}
        )
        for x in (bundle, model)
    )
    assert got == want
    soundfile.write(tmp_path / "a.wav", np.stack([sounds[0]] * 2, 1), 16000, "FLOAT")
    capsys.readouterr()
    assert main(["run", path, str(tmp_path / "a.wav"), "--max-tokens", "7"]) == 0
    assert capsys.readouterr().out.startswith(want["text"].strip() + "\n")
    (tmp_path / "b.wav").write_bytes(b"RIFF" + bytes(50))
    assert main(["run", path, str(tmp_path / "b.wav")]) == 1
    assert "b.wav is no readable sound" in capsys.readouterr().err
    assert main(["run", path, "--prompt", "Hello"]) == 2
    assert "takes no text" in capsys.readouterr().err


@torch.no_grad()
def test_an_encoder_takes_the_originals_keywords(compiled):
    model, bundle, _ = compiled(BERT)
    inputs, want = (x := padded_batch(bundle)), model(**x)
    neutral = {"position_ids": None, "output_attentions": False, "use_cache": True}
    got = bundle(**inputs, **neutral, return_dict=True)
    assert type(got) is type(want) and relative_error(got.pooler_output, want.pooler_output) < 1e-5
    as_tuple = bundle(inputs.input_ids, attention_mask=inputs.attention_mask.bool(), return_dict=False)
    assert type(as_tuple) is tuple and torch.equal(as_tuple[0], got[0])
    with pytest.raises(ValueError, match="output_hidden_states=True needs a bundle"):
        bundle(**inputs, output_hidden_states=True)
    with pytest.raises(ValueError, match="labels is not an input"):
        bundle(**inputs, labels=inputs.input_ids)
    with pytest.raises(ValueError, match="can't generate"):
        bundle.generate(**inputs)


def test_an_encoder_works_in_a_sentence_transformer_a_pipeline_and_the_command(
    compiled, tmp_path, monkeypatch
):
    model, bundle, path = compiled(BERT)
    application = SentenceTransformer(str(Path(path).parent))
    want = application.encode(SENTENCES, convert_to_tensor=True)
    application[0].model = bundle
    assert not list(application.parameters())
    assert relative_error(application.encode(SENTENCES, convert_to_tensor=True), want) < 1e-5

    got, want = (
        torch.tensor(
            transformers.pipeline("feature-extraction", model=x, tokenizer=bundle.tokenizer)(SENTENCES[0])
        )
        for x in (bundle, model)
    )
    assert relative_error(got, want) < 1e-5
    monkeypatch.chdir(tmp_path)
    Path("lines.txt").write_text("\r\n\r\n".join(SENTENCES[:2]), "utf-16")
    assert main(["run", path, "--text", "lines.txt", "--text", SENTENCES[2], "-o", "out.npz"]) == 0
    saved = np.load("out.npz")
    assert relative_error(torch.tensor(saved["last_hidden_state"][:1]), want) < 1e-5
    assert saved["attention_mask"].sum(1).tolist() == list(map(len, bundle.tokenizer(SENTENCES).input_ids))


def test_an_image_is_classified_by_a_pipeline_and_by_the_command(compiled, tmp_path, capsys):
    model, bundle, path = compiled(VIT)
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (50, 70, 4), np.uint8)).save(
        file := tmp_path / "a.png"
    )
    got, want = (
        transformers.pipeline("image-classification", model=x, image_processor=bundle.processor)(str(file))[0]
        for x in (bundle, model)
    )
    assert got == {"label": want["label"], "score": pytest.approx(want["score"], rel=1e-4)}
    assert main(["run", path, str(file)]) == 0
    assert f"\n{want['label']} {want['score']:.0%}; " in capsys.readouterr().out


def test_a_call_on_tensors_does_not_import_transformers(compiled):
    code = "import sys, torch, tilewright; ids = torch.ones(1, 3).long()\n"
    code += "for path in sys.argv[1:]: tilewright.load(path)(ids, return_dict=True)[0]\n"
    code += "assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, compiled(BERT)[2], compiled(LLAMA)[2]], check=True)


def test_any_bundle_is_a_module_and_an_old_one_says_to_compile_again():
    bundle = tilewright.compile(lambda x: 2 * x, torch.ones(3))
    assert torch.nn.Sequential(bundle, torch.nn.Tanh()).eval()(torch.zeros(3)).sum() == 0
    assert not hasattr(bundle, "config") and not bundle.state_dict()
    with pytest.raises(ValueError, match="no Hugging Face model"):
        bundle.generate()
    old, plain = (
        tilewright.load(Path(__file__).parents[1] / "released" / x) for x in ("causal.tw", "plain.tw")
    )
    for use in (old.generate, lambda: old.config, lambda: old.tokenizer, lambda: plain(return_dict=True)):
        with pytest.raises(ValueError, match="compile it again"):
            use()
    ids = torch.ones(1, 4).long()
    assert torch.equal(old(ids, logits_to_keep=1).logits, old(ids).logits[:, -1:])


@pytest.mark.parametrize(("format", "most_error", "share"), [("int8", 0.02, 0.4), ("int4g8", 0.25, 0.3)])
@torch.no_grad()
def test_a_cache_in_a_format_is_smaller_and_stays_near_the_original(monkeypatch, format, most_error, share):
    monkeypatch.setattr(writer, "_other_keys", lambda _: ())
    config = transformers.GPT2Config(n_embd=64, n_head=2, n_layer=1, vocab_size=64, initializer_range=0.1)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(64, (2, 300))
    bundle, cache, logits = tilewright.compile(model, kv_cache=format), None, []
    ends = [5, 6, 45, *range(46, 70), 255, 256, 257, 300]
    for start, end in zip([0, *ends], ends, strict=False):
        part, cache = bundle(ids[:, start:end], past_key_values=copy.deepcopy(cache)).to_tuple()
        logits.append(part)
    assert 1e-4 < relative_error(torch.cat(logits, 1), model(ids).logits) < most_error
    # A group that fills a token at a time ends as it would in one piece.
    assert relative_error(logits[-1], bundle(ids).logits[:, 257:]) < most_error / 10
    assert sum(x.nbytes for x in cache.filled(300)) < share * 2 * 300 * 2 * 64 * 4
    assert bundle.generate(ids[:, :9], num_beams=2, **GREEDY, pad_token_id=0).shape == (2, 16)


def test_a_cache_format_is_refused_where_it_does_not_apply():
    with pytest.raises(ValueError, match="share no scale"):
        tilewright.compile(torch.nn.Linear(2, 2), torch.ones(2), kv_cache="nvfp4")
    with pytest.raises(ValueError, match="for a causal Hugging Face model"):
        tilewright.compile(torch.nn.Linear(2, 2), torch.ones(2), kv_cache="int8")
