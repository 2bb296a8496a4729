"""GGUF files, and folders that were quantised by GPTQ or AWQ."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from support import relative_error

import tilewright
from tilewright.cli import main
from tilewright.models import open_model
from tilewright.models.gguf_blocks import BLOCKS, read_blocks
from tilewright.models.model import ModelError
from tilewright.passes.quant.formats import format_named
from tilewright.quant.coded import materialised
from tilewright.quant.rounding import values_of

TYPES = gguf.GGMLQuantizationType
IDS = torch.tensor([[5, 9, 2, 40, 7, 33, 1]])


def random_blocks(kind, rows, depth):
    """Any bytes are valid blocks. Those with scales that are large or not finite are left out."""
    count, size = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    rng = np.random.default_rng(rows)
    blocks = rng.integers(0, 256, (4000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        is_small = np.abs(gguf.dequantize(blocks, TYPES[kind])).max(1) < 0.3
    return rng.choice(blocks[is_small], rows * depth // count).reshape(rows, -1)


def llama(width=256, tied=False):
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "vocab_size": 64}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=tied
    )
    return transformers.LlamaForCausalLM(config).eval()


def write_gguf(path, model, kinds):
    """Each matrix takes the next of the types, with random blocks unless that is one of floats."""
    config, writer, kinds = model.config, gguf.GGUFWriter(path, "llama"), iter(kinds)
    writer.add_context_length(64)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(1)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(64)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for name, weight in model.named_parameters():
        kind, values = next(kinds) if weight.dim() == 2 else "F32", weight.detach().numpy()
        is_float = kind in ("F32", "F16", "BF16")
        data = gguf.quantize(values, TYPES[kind]) if is_float else random_blocks(kind, *weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=TYPES[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def dequantised_by_transformers(path):
    return transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )


def assert_same_weights(path):
    ours, theirs = open_model(path).module, dequantised_by_transformers(path)
    for (name, x), y in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert torch.equal(materialised(x), y), name
        assert x.dim() == 1 or x.untyped_storage().nbytes() == 4, name


@pytest.mark.parametrize("kind", BLOCKS)
def test_blocks_decode_to_the_values_of_the_gguf_package(kind):
    data = random_blocks(kind, 5, 512)
    values = values_of(read_blocks(kind, torch.tensor(data)), format_named(kind), 1)
    assert np.array_equal(values.numpy(), gguf.dequantize(data, TYPES[kind]))


@torch.no_grad()
def test_a_gguf_file_keeps_its_codes_and_gives_the_dequantised_models_logits(tmp_path):
    path = write_gguf(tmp_path / "tiny.gguf", llama(), BLOCKS)
    assert_same_weights(path)
    assert main(["compile", str(path), "-o", str(tmp_path / "tiny.tw")]) == 0
    bundle = tilewright.load(tmp_path / "tiny.tw")
    assert relative_error(bundle(IDS).logits, dequantised_by_transformers(path)(IDS).logits) < 1e-5
    formats = bundle.contents.manifest["builds"][0]["formats"]
    assert {(x["format"].upper(), x["error"]) for x in formats} == {(kind, 0) for kind in BLOCKS}
    assert sum(x.nbytes for x in bundle.contents.weights.values()) < 1.05 * path.stat().st_size


@torch.no_grad()
def test_a_gguf_file_with_a_tied_head_takes_int8_activations_and_other_formats(tmp_path):
    path = write_gguf(tmp_path / "tiny.gguf", llama(64, tied=True), ["Q8_0", "F16", "BF16", *["Q4_0"] * 5])
    assert_same_weights(path)
    bundle = tilewright.compile(path, activations="int8", weights={"q_proj": "int8g32"})
    assert 1e-4 < relative_error(bundle(IDS).logits, dequantised_by_transformers(path)(IDS).logits) < 0.05
    formats = bundle.contents.manifest["builds"][0]["formats"]
    assert {x["format"] for x in formats} == {"q8_0", "int8g32", "bf16", "q4_0"}
    with pytest.raises(ValueError, match="quantised already"):
        tilewright.compile(path, weights="auto")


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")
@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q8_0", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL"])
def test_what_llama_cpp_has_quantised_decodes_exactly(tmp_path, kind):
    source = write_gguf(tmp_path / "floats.gguf", llama(), ["F32"] * 9)
    subprocess.run(["llama-quantize", source, tmp_path / "tiny.gguf", kind], check=True, capture_output=True)
    assert_same_weights(tmp_path / "tiny.gguf")


def test_other_types_and_damaged_files_get_errors_that_name_the_cause(tmp_path):
    def error_of(content):
        (tmp_path / "bad.gguf").write_bytes(content)
        with pytest.raises(ValueError, match=r"bad\.gguf") as caught:
            open_model(tmp_path / "bad.gguf")
        return str(caught.value)

    other, good = (write_gguf(tmp_path / kind, llama(), [kind] * 9).read_bytes() for kind in ("Q2_K", "Q8_0"))
    assert "token_embd.weight as Q2_K" in error_of(other)
    for length in (10, 200, len(good) - 100):
        assert "truncated or damaged" in error_of(good[:length])
    assert "does not start with GGUF" in error_of(b"<html>" + good)
    assert "output.weight in" in error_of(good[:-34] + b"\xff" * 34)
    assert "lacks the weight" in error_of(good.replace(b"ffn_up", b"ffn_uq"))
    assert "can't build the model" in error_of(good.replace(b"llama", b"alpac"))


def in_words(codes, bits):
    """Each row as one stream of bits."""
    streams = (sum(code << bits * place for place, code in enumerate(row)) for row in codes.tolist())
    rows = [np.frombuffer(x.to_bytes(codes.shape[1] * bits // 8, "little"), np.int32) for x in streams]
    return torch.tensor(np.stack(rows))


def write_packed(folder, model, method, bits=4, group=32, desc_act=False, **settings):
    """Saves the model with random codes in its blocks, and gives it their values."""
    tensors = {name: x.half() for name, x in model.state_dict().items()}
    model.half().float()
    for name, layer in model.named_modules():
        is_linear = isinstance(layer, torch.nn.Linear)
        if name == "lm_head" or not (is_linear or isinstance(layer, transformers.Conv1D)):
            continue
        weight = layer.weight.data.T if is_linear else layer.weight.data
        depth, rows = weight.shape
        groups = (torch.randperm(depth) if desc_act else torch.arange(depth)) // (
            group if group > 0 else depth
        )
        codes, zeros = (torch.randint(1 << bits, (n, rows)) for n in (depth, int(groups.max()) + 1))
        scales = (torch.rand(zeros.shape) / (4 << bits)).half()
        weight.copy_((codes - zeros[groups]) * scales[groups].float())
        if method == "awq":
            codes, zeros = (
                x.view(len(x), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1) for x in (codes, zeros)
            )
            parts = {"qweight": in_words(codes, 4), "qzeros": in_words(zeros, 4)}
        else:
            zeros = (zeros - int("checkpoint_format" not in settings)) % (1 << bits)
            parts = {
                "qweight": in_words(codes.T, bits).T,
                "qzeros": in_words(zeros, bits),
                "g_idx": groups.int(),
            }
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{part}": x.contiguous() for part, x in (parts | {"scales": scales}).items()}
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    described = {"quant_method": method, "bits": bits, "group_size": group, "desc_act": desc_act, **settings}
    extra = {"architectures": [type(model).__name__], "quantization_config": described}
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | extra))
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "awq", "version": "GEMM"},
        {"method": "awq", "group": 48},
        {"method": "gptq", "bits": 2},
        {"method": "gptq", "bits": 3, "group": -1},
        {"method": "gptq", "bits": 8, "checkpoint_format": "gptq_v2"},
    ],
)
def test_gptq_and_awq_weights_decode_exactly(tmp_path, settings):
    model = llama(64, tied=True)
    ours = open_model(write_packed(tmp_path / "model", model, **settings)).module
    for (name, x), y in zip(ours.named_parameters(), model.parameters(), strict=True):
        assert torch.equal(materialised(x), y), name


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_a_gptq_folder_with_reordered_inputs_compiles_to_its_own_size(tmp_path, family):
    config = transformers.GPT2Config(n_embd=64, n_head=2, n_layer=1, n_positions=32, vocab_size=64)
    model = llama(64) if family == "llama" else transformers.GPT2LMHeadModel(config).eval()
    folder = write_packed(tmp_path / "model", model, "gptq", desc_act=True)
    bundle = tilewright.compile(folder)
    assert relative_error(bundle(IDS).logits, model(IDS).logits) < 1e-5
    assert {x["format"] for x in bundle.contents.manifest["builds"][0]["formats"]} == {"zp4g32", "fp16"}
    stored = sum(x.nbytes for x in bundle.contents.weights.values())
    assert stored < 1.1 * (folder / "model.safetensors").stat().st_size


def test_other_layouts_and_damaged_folders_get_errors_that_name_the_cause(tmp_path):
    with pytest.raises(ModelError, match="awq with 4 bits in the layout 'gemv'"):
        open_model(write_packed(tmp_path / "gemv", llama(64), "awq", version="gemv"))
    folder = write_packed(tmp_path / "model", llama(64), "gptq")
    (folder / "config.json").write_text(
        (folder / "config.json").read_text().replace('"bits": 4', '"bits": 8')
    )
    with pytest.raises(ModelError, match=r"down_proj in .* has qweight as"):
        open_model(folder)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(ModelError, match="not a readable model folder"):
        open_model(folder)
