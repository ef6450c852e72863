import json
import math

import pytest
import torch
from safetensors.torch import load_file

from engines.adapters import load_engine
from engines.checkpoints import rounded_checkpoint
from engines.errors import CourseError
from engines.mini import rounding
from engines.mini.cache import StaticCache
from engines.mini.calibrate import awq_factors
from engines.mini.cpu.int8 import Int8Linear
from engines.mini.cpu.layers import cpu_linear
from engines.mini.gpu.packed import PackedLinear
from engines.mini.weights import Fp8Checkpoint, assemble
from engines.models import CPU_MODEL, Model
from engines.protocol import Details
from helpers.measure.agreement import evaluation_tokens
from helpers.measure.reference import Reference


def read_awq(packed):
    """The format, spelled out on hex digits: from the right they hold columns 0 2 4 6 1 3 5 7."""
    rows = [[f"{word & 0xFFFFFFFF:08x}"[::-1] for word in row] for row in packed.tolist()]
    return torch.tensor([[int(word[slot], 16) for word in row for slot in (0, 4, 1, 5, 2, 6, 3, 7)] for row in rows])


def test_a_known_word():
    assert rounding.pack_awq(torch.arange(8)[None]).item() == 0x75316420


@pytest.mark.parametrize("seed", range(5))
def test_packing_is_exact(seed):
    codes = torch.randint(16, (seed + 1, 40), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    packed = rounding.pack_awq(codes)
    assert packed.dtype == torch.int32
    assert read_awq(packed).tolist() == rounding.unpack_awq(packed).tolist() == codes.tolist()


@pytest.mark.parametrize("change", [lambda w: w, lambda w: w.abs() + 3, lambda w: w * 0, lambda w: w**5])
def test_rounding_errs_by_about_half_a_step_at_most(change):
    weight = change(torch.randn(6, 256, generator=torch.Generator().manual_seed(0)))
    codes, scales, zeros = rounding.round_to_groups(weight)
    error = (rounding.dequantize(codes, scales, zeros) - weight).abs().view(6, 2, 128).amax(-1)
    assert (error <= 0.51 * scales).all()
    assert codes.max() <= 15 and zeros.max() <= 15


@pytest.mark.parametrize(("file_format", "tolerance"), [("awq", 0.12), ("fp8", 0.04)])
def test_checkpoints_read_back_by_the_published_layout(tiny, file_format, tolerance):
    folder, name = rounded_checkpoint(tiny.folder, file_format), "model.layers.1.mlp.down_proj"
    original = load_file(tiny.folder / "model-1.safetensors")[f"{name}.weight"].float()
    stored = {key.removeprefix(f"{name}."): value for key, value in load_file(folder / "model-1.safetensors").items()}
    if file_format == "awq":
        zeros, scales = read_awq(stored["qzeros"]).repeat_interleave(128, 0), stored["scales"].repeat_interleave(128, 0)
        restored = ((read_awq(stored["qweight"]) - zeros) * scales).T
    else:
        restored = stored["weight"].float() * torch.kron(stored["weight_scale_inv"], torch.ones(128, 128))
    assert 0 < (restored - original).norm() / original.norm() < tolerance
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"] == file_format


def test_a_width_that_does_not_divide_is_refused(save_model):
    with pytest.raises(CourseError, match="multiples of 128"):
        rounded_checkpoint(save_model("llama")[1], "awq")


def cpu_layer(rounded, bits, bias):
    codes, scales, _ = rounded
    return cpu_linear(rounded, bias, 4) if bits == 4 else Int8Linear((codes.short() - 128).char(), scales[:, 0], bias)


@pytest.mark.parametrize("layer", [PackedLinear, cpu_layer])
@pytest.mark.parametrize("count", [1, 5, 60])
@pytest.mark.parametrize(("bits", "group", "outputs"), [(8, 0, 19), (4, 64, 48), (4, 128, 80)])
def test_quantized_layers_multiply_by_the_restored_matrix(layer, count, bits, group, outputs, monkeypatch):
    monkeypatch.setattr(rounding, "SLAB", 1000)
    torch.manual_seed(0)
    x, weight, bias = torch.randn(1, count, 384), torch.randn(outputs, 384), torch.randn(outputs)
    rounded = rounding.round_rows(weight) if bits == 8 else rounding.round_to_groups(weight, 4, group)
    restored = rounding.dequantize(*rounded)
    expected = x @ restored.T + bias
    assert (layer(rounded, bits, bias)(x) - expected).norm() < 0.01 * expected.norm()
    assert (restored - weight).norm() < {8: 0.01, 4: 0.11}[bits] * weight.norm()


@pytest.mark.parametrize(("layout", "settings"), [("llama", {"attention_bias": True, "mlp_bias": True}), ("qwen3", {})])
def test_scaling_alone_leaves_the_model_the_same(save_model, layout, settings):
    model, folder = save_model(layout, **settings)
    tokens = torch.randint(300, (2, 20))
    before, factors = model(tokens).logits, awq_factors(folder, tokens, "cpu")
    for name, weight in model.named_parameters():
        for factor in factors.get(name, []):
            assert factor.std() > 0.01
            weight *= factor
    torch.testing.assert_close(model(tokens).logits, before, atol=1e-3, rtol=1e-3)


def test_quality_on_real_weights():
    """In fp32 on every CPU, so that this measures the rounding alone: bf16 adds half a per cent of its own."""
    model = Model(CPU_MODEL)
    tokens, reference = torch.tensor([evaluation_tokens(model)]), Reference(model.folder)
    exact = math.exp(reference.model(tokens, labels=tokens).loss)
    for name, weight in reference.model.named_parameters():
        if name.endswith("_proj.weight"):
            weight.data = rounding.dequantize(*rounding.round_to_groups(weight.data, 4, 64))
    plain = math.exp(reference.model(tokens, labels=tokens).loss)

    @torch.inference_mode()
    def perplexity(engine):
        """In one prefill. A thousand decode steps would take minutes, and `test_check` holds those to these weights."""
        decoder = engine.engine.runner.model
        cache = StaticCache(decoder, [0], capacity=tokens.shape[1])
        logits = decoder.logits(decoder(tokens.to(engine.device), cache.advance(tokens.shape[1]), cache)[0])
        return math.exp(torch.nn.functional.cross_entropy(logits[:-1].cpu(), tokens[0, 1:]))

    with load_engine("mini+fp32+int8", CPU_MODEL) as int8, load_engine("mini+fp32+int4", CPU_MODEL) as int4:
        assert perplexity(int8) == pytest.approx(exact, rel=0.01)
        assert perplexity(int4) - exact < 0.6 * (plain - exact)


def test_the_checks_reference_takes_on_the_weights_of_minis_fp8(tiny):
    model = assemble(tiny.folder, Fp8Checkpoint(tiny.folder, "cpu", torch.float32, int8=True, plain=True))
    reference, tokens = Reference(tiny.folder), list(range(5, 25))
    cache = StaticCache(model, padding=[0], capacity=20)
    hidden = model(torch.tensor([tokens]), cache.advance(20), cache)
    logprobs = model.logits(hidden[:, -4:])[0].log_softmax(-1)
    assert (logprobs - reference.logprobs(tokens[:17], [*tokens[17:], 0])).abs().max() > 0.1
    reference.round_like(Details("fp32", int8_rows=True, fp8_rows=True))
    assert (logprobs - reference.logprobs(tokens[:17], [*tokens[17:], 0])).abs().max() < 0.01
