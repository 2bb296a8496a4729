"""Pretrained models, cut to a few layers where they are deep. `benchmarks/` runs them whole."""

import pytest
import torch
import transformers
from support import Compiled, compile_for, relative_error
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

pytestmark = pytest.mark.models

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_ARITHMETIC = {"aten::empty", "aten::empty_strided", "aten::as_strided", "aten::detach", "aten::alias"}


def load(kind, name, **settings):
    transformers.logging.set_verbosity_error()
    return kind.from_pretrained(name, dtype=torch.float32, **settings).eval()


def padded_batch(rows, length):
    mask = torch.arange(length) < torch.linspace(length, 3, rows)[:, None]
    return {"input_ids": torch.randint(1000, 20_000, (rows, length)), "attention_mask": mask.long()}


@pytest.mark.parametrize("freeze", [False, True])
def test_minilm_matches_eager_and_runs_no_aten_arithmetic(freeze):
    model, batch = load(AutoModel, MINILM), padded_batch(3, 21)
    compiled = Compiled(model, freeze=freeze)
    assert relative_error(compiled(**batch)[0], model(**batch)[0]) <= 1e-5
    with torch.profiler.profile() as profile:
        compiled(**batch)
    assert {event.name for event in profile.events() if event.name.startswith("aten::")} <= NO_ARITHMETIC


@pytest.mark.slow
def test_minilm_over_many_shapes_compiles_twice():
    model = load(AutoModel, MINILM, num_hidden_layers=2)
    compiled = Compiled(model, freeze=True)
    for shape in [(2, 9), (3, 40), (7, 5), (2, 170), (5, 33)]:
        batch = padded_batch(*shape)
        assert relative_error(compiled(**batch)[0], model(**batch)[0]) <= 1e-5
    assert len(compiled.graphs) == 2


@pytest.mark.slow
def test_a_minilm_layer_in_triton_matches_eager_and_compiles_for_gpus():
    model, batch = load(AutoModel, MINILM, num_hidden_layers=1), padded_batch(2, 12)
    compiled = Compiled(model, target="interpreter")
    assert relative_error(compiled(**batch)[0], model(**batch)[0]) <= 1e-5
    ((plan, engine),) = compiled.graphs
    for launch in plan.launches:
        assert compile_for(engine.launcher(launch), "cuda:90").metadata.shared <= 232_448


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("name", "depth"), [("distilbert/distilgpt2", "n_layer"), (SMOLLM, "num_hidden_layers")]
)
def test_language_models(name, depth, attention):
    model = load(AutoModelForCausalLM, name, attn_implementation=attention, **{depth: 2})
    batch = padded_batch(2, 19)
    assert relative_error(Compiled(model, freeze=True)(**batch).logits, model(**batch).logits) <= 1e-4


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("google/vit-base-patch16-224", {"num_hidden_layers": 2}),
        pytest.param("microsoft/resnet-50", {}, marks=pytest.mark.slow),
    ],
)
def test_vision_models(name, settings):
    model, image = load(AutoModelForImageClassification, name, **settings), torch.randn(1, 3, 224, 224)
    assert relative_error(Compiled(model, freeze=True)(image).logits, model(image).logits) <= 1e-4


@pytest.mark.parametrize(("length", "target"), [(7, "cpu"), (128, "cpu"), (128, "cuda:90")])
def test_a_llama_layer_is_at_most_eight_kernels(length, target):
    model = load(AutoModel, SMOLLM, num_hidden_layers=1)
    hidden = torch.randn(1, length, model.config.hidden_size)
    positions = model.rotary_emb(hidden, torch.arange(length)[None])
    compiled = Compiled(model.layers[0], target=target)
    compiled(hidden, position_embeddings=positions)
    assert len(compiled.graphs) == 1
    assert len(compiled.launches) <= 8


def test_generate_with_a_static_cache_gives_eagers_tokens_from_two_graphs():
    model = load(AutoModelForCausalLM, SMOLLM, num_hidden_layers=3)
    prompt = AutoTokenizer.from_pretrained(SMOLLM)("The capital of France is", return_tensors="pt")
    settings = {
        "max_new_tokens": 10,
        "min_new_tokens": 10,
        "do_sample": False,
        "cache_implementation": "static",
    }
    want = model.generate(**prompt, **settings)
    compiled = Compiled(model.forward, freeze=True)
    model.forward = compiled._function
    assert torch.equal(model.generate(**prompt, **settings), want)
    assert len(compiled.graphs) == 2
