"""The recipes of docs/compile-time.md, run as they are written, on small models."""

import copy
import re
from pathlib import Path

import pytest
import torch
import transformers
from support import relative_error

PAGE = Path(__file__).parent.parent / "docs" / "compile-time.md"
ENCODE, GENERATE, TRAIN = re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text())

pytestmark = pytest.mark.filterwarnings("error::tilewright.faults.FallbackWarning")


@pytest.fixture
def graphs():
    """The number of graphs that Dynamo has made. The settings that a recipe changes are put back."""
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    with (
        torch.fx.experimental._config.patch(backed_size_oblivious=False),
        torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=False),
    ):
        yield lambda: counts["unique_graphs"] - before


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 64}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=2, eos_token_id=None, **sizes)
    )


def test_one_graph_encodes_any_batch(graphs):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(
        "sentence-transformers/all-MiniLM-L6-v2", device="cpu", config_kwargs={"num_hidden_layers": 1}
    )
    batches = [["A compiler.", "The cat sat on the mat", "Yes"], ["One sentence alone"], ["word " * 70, "no"]]
    wanted = [model.encode(x, convert_to_tensor=True) for x in batches]
    exec(ENCODE, {"torch": torch, "model": model})
    for batch, want in zip(batches, wanted, strict=True):
        assert relative_error(model.encode(batch, convert_to_tensor=True), want) < 2e-6
    assert graphs() == (1 if torch.__version__ >= "2.13" else 2)


@pytest.mark.parametrize(
    "cache", [{}, {"cache_implementation": "static", "max_cache_len": 40}], ids=["default", "static"]
)
def test_two_graphs_generate_from_any_prompt(cache, graphs):
    eager = llama().eval()
    model = copy.deepcopy(eager)
    exec(GENERATE, {"torch": torch, "model": model})
    for length in (5, 11, 23):
        prompt = torch.randint(64, (1, length))
        got, want = (x.generate(prompt, max_new_tokens=5, do_sample=False, **cache) for x in (model, eager))
        assert torch.equal(got, want)
    assert graphs() == 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_checkpointed_layers_with_adapters_share_one_graph(graphs):
    import peft

    base = llama()
    base.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    ).train()
    eager = copy.deepcopy(model)
    exec(TRAIN, {"torch": torch, "layers": base.model.layers})

    def gradient(model, ids):
        model.zero_grad()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        return torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])

    for ids in (torch.randint(64, (3, 9)), torch.randint(64, (4, 14))):
        assert relative_error(gradient(model, ids), gradient(eager, ids)) < 1e-5
    assert graphs() == 1
