"""Each Triton kernel against fp32 PyTorch: on the GPU if there is one, and otherwise in Triton's interpreter."""

import gc
import random
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

if not find_spec("triton"):
    pytest.skip("Triton is not installed", allow_module_level=True)

from answers.stage3 import RIGHT
from speculating import FREE, Oracle, continuation, finish

from engines.mine.install import load_part
from engines.mine.parts import PARTS
from engines.mini import LLM
from engines.mini.async_scheduler import AsyncScheduler
from engines.mini.blocks import BLOCK
from engines.mini.config import Config
from engines.mini.gpu.attention import AttentionMetadata, attend, tile_queries
from engines.mini.gpu.dequantize import dequantize_matrix
from engines.mini.gpu.elementwise import fused_rms_norm, fused_swiglu
from engines.mini.gpu.matmul import matmul
from engines.mini.gpu.packed import Fp8Linear, PackedLinear
from engines.mini.gpu.residual import ResidualStream
from engines.mini.gpu.runner import GraphRunner
from engines.mini.model import HeadNorm, Linear, RMSNorm
from engines.mini.rounding import dequantize, round_rows, round_rows_to_fp8, round_to_groups
from engines.mini.sampling import SamplingParams
from engines.mini.sequence import Sequence
from engines.mini.speculation.loop import SpeculativeScheduler
from engines.mini.speculation.policy import SpeculationPolicy
from engines.mini.weights import load_decoder
from helpers.exercises import part_exercise

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
# NumPy, which the interpreter runs on, has no bf16.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3} | ({torch.bfloat16: 2e-2} if GPU else {})
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def assert_near(answer, expected, dtype):
    assert answer.dtype == dtype and answer.shape == expected.shape
    assert (answer.float() - expected).abs().max() <= TOLERANCES[dtype] * expected.abs().max()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("rows", "width"), [(1, 3), (3, 1024), (2, 2500)])
def test_elementwise_kernels(dtype, rows, width):
    torch.manual_seed(width)
    x, up, gain = (torch.randn(shape).to(DEVICE, dtype) for shape in [(rows, width), (rows, width), width])
    assert_near(fused_swiglu(torch.cat([x, up], 1)), F.silu(x.float()) * up.float(), dtype)
    assert_near(fused_rms_norm(x, gain, 0.1), F.rms_norm(x.float(), [width], gain.float(), 0.1), dtype)


@pytest.mark.skipif(GPU, reason="a learner's kernel is always checked in the interpreter")
@pytest.mark.parametrize(
    ("name", "text", "replacement", "words"),
    [
        ("fused_swiglu", "(-g)), mask=live)", "(-g)))", "tl.store is out of bounds"),
        ("fused_swiglu", "half, mask=live, other=0.0)", "half)", "tl.load is out of bounds"),
        ("fused_swiglu", "index < total", "index <= total", "line 12 of mine/fused_swiglu.py"),
        ("fused_swiglu", 'triton.cdiv(result.numel(), meta["SIZE"])', "1", "never stored"),
        ("fused_swiglu", ", device=gate_up.device", "", "without a device"),
        ("fused_swiglu", "kernel[lambda", "return gate_up[:, :half]\n    kernel[lambda", "no Triton kernel"),
        ("fused_rms_norm", ", other=0.0", "", "other=0.0"),
        ("fused_rms_norm", "target += tl.program_id(0) * N", "pass", "two programs"),
        ("fused_rms_norm", "gain + at", "gain + tl.program_id(0) * N + at", "tl.load is out of bounds"),
    ],
)
def test_the_checker_names_faults_that_the_interpreter_forgives(name, text, replacement, words):
    assert text in RIGHT[name]
    attempt = load_part(PARTS[name], RIGHT[name].replace(text, replacement).encode())
    assert words in (part_exercise(name).fault(attempt) or "it passed")


INTERPRETED_CASES = {
    *(("floats", 75, count, dtype) for count in (1, 3, 37) for dtype in TOLERANCES),
    ("floats", 2200, 1, torch.float32),
    ("int8", 576, 3, torch.float16),
    ("int4/64", 64, 1, torch.float16),
    ("int4/64", 64, 130, torch.float16),
    ("int4/128", 640, 3, torch.float32),
    ("int4/256", 256, 37, torch.float16),
    ("fp8", 80, 3, torch.float16),
}


def random_linear(kind, outputs, inputs, dtype, biased):
    """A layer, and the fp32 function that it stands for."""
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(DEVICE, dtype)
    bias = torch.randn(outputs).to(DEVICE, dtype) if biased else None
    linear = Linear(weight, bias)
    if kind == "fp8":
        values, scales = round_rows_to_fp8(weight)
        linear, weight = Fp8Linear(values, scales, bias), values.float() * scales[:, None]
    elif kind != "floats":
        rounded = round_rows(weight) if kind == "int8" else round_to_groups(weight, 4, int(kind.removeprefix("int4/")))
        linear, weight = PackedLinear(rounded, 8 if kind == "int8" else 4, bias), dequantize(*rounded)
    return linear, lambda x: x @ weight.float().T + (bias.float() if biased else 0)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("count", [1, 3, 37, 130, 520])
@pytest.mark.parametrize(
    ("kind", "width", "ffn", "biased"),
    [
        ("floats", 75, 11, True),
        ("floats", 2200, 8, False),
        ("int8", 576, 64, True),
        ("int4/64", 64, 64, False),
        ("int4/128", 640, 128, True),
        ("int4/256", 256, 256, False),
        ("fp8", 80, 48, True),
    ],
)
def test_the_residual_stream_through_an_ffn_and_a_projection(dtype, count, kind, width, ffn, biased):
    rounds_tokens = kind == "fp8" and count > 64
    if kind == "fp8" and (dtype != (torch.bfloat16 if GPU else torch.float16) or (rounds_tokens and not GPU)):
        pytest.skip("fp8 goes with bf16, and its own arithmetic needs a GPU")
    if not GPU and (kind, width, count, dtype) not in INTERPRETED_CASES:
        pytest.skip("the interpreter is slow, so it takes one case for each path")
    torch.manual_seed(width + count)
    x, gain = torch.randn(count, width).to(DEVICE, dtype), torch.randn(width).to(DEVICE, dtype)
    sizes = [(2 * ffn, width), (width, ffn), (48 if kind == "fp8" else 22, width)]
    (gate_up, exact_gate_up), (down, exact_down), (last, exact_last) = (
        random_linear(kind, *size, dtype, biased) for size in sizes
    )
    gate, up = exact_gate_up(F.rms_norm(x.float(), [width], gain.float(), 0.1)).chunk(2, -1)
    added = x + exact_down(F.silu(gate) * up)
    expected = exact_last(F.rms_norm(added, [width], gain.float(), 0.1))

    stream, norm = ResidualStream(x.clone()), RMSNorm(gain, 0.1)
    stream.add(down, stream.project_gated(norm, gate_up))
    answers = [stream.total(), stream.project(norm, last).sum(0), stream.project(norm, last, split=False)[0], stream.x]
    for answer, exact in zip(answers, [added, expected, expected, added], strict=True):
        if rounds_tokens:  # fp8 keeps three bits after the first, so each input is off by 2.6% on average
            assert (answer - exact).norm() < 0.06 * exact.norm()
        else:
            assert_near(answer.to(dtype), exact, dtype)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_every_code_and_zero_point_is_dequantized_exactly(bits, dtype):
    codes = ((torch.arange(16)[:, None] * 7 + torch.arange(256)) % 2**bits).to(DEVICE, torch.uint8)
    zeros = (torch.arange(32).view(16, 2) % 16 if bits == 4 else torch.full((16, 1), 128)).to(DEVICE, torch.uint8)
    rounded = (codes, torch.full_like(zeros, 0.25, dtype=torch.float32), zeros)
    linear, expected = PackedLinear(rounded, bits), dequantize(*rounded)
    assert torch.equal(dequantize_matrix(linear, dtype).float(), expected)
    one_hot = torch.eye(256).to(DEVICE, dtype)
    assert torch.equal(matmul(one_hot, linear).sum(0).T, expected)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("steps", [[(0, 1)], [(150, 1), (7, 1), (64, 1)], [(0, 70), (90, 1), (33, 19)]])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "normed"), [(2, 2, 64, None, False), (7, 1, 24, 40, True)]
)
def test_attention_over_scattered_blocks(dtype, steps, heads, kv_heads, size, window, normed):
    torch.manual_seed(0)
    config, decoding = Config(1, 0, heads, kv_heads, size, 0, 0, 0, 0.01, ()), all(count == 1 for _, count in steps)
    tables = torch.randperm(30).view(3, 10)
    slots = (tables[..., None] * BLOCK + torch.arange(BLOCK)).flatten(1)
    cache = torch.full(
        (2, 30 * BLOCK, kv_heads, size), torch.nan, dtype=dtype
    )  # what was never written must not be read
    turns = torch.polar(torch.ones(160, size // 2), torch.rand(160, size // 2) * 6)
    gain = 1 + torch.rand(heads + kv_heads, size).to(dtype)
    per_tile = tile_queries(config, decoding, dtype.itemsize) // (heads // kv_heads)
    inputs, expected, positions, sequences, tiles = [], [], [], [], []
    for row, (start, count) in enumerate(steps):
        cache[:, slots[row, :start]] = past = torch.randn(2, start, kv_heads, size).to(dtype)
        inputs.append(torch.randn(count, heads + 2 * kv_heads, size).to(dtype))
        qk, v = inputs[-1].float().split([heads + kv_heads, kv_heads], 1)
        qk = F.rms_norm(qk, [size], None, 0.01) * gain if normed else qk
        turned = torch.complex(*qk.chunk(2, -1)) * turns[start : start + count, None]
        q, k = torch.cat([turned.real, turned.imag], -1).split([heads, kv_heads], 1)
        k, v = (
            torch.cat(pair).repeat_interleave(heads // kv_heads, 1) for pair in zip(past.float(), (k, v), strict=True)
        )
        age = torch.arange(start, start + count)[:, None] - torch.arange(start + count)
        scores = torch.einsum("thd,shd->hts", q, k).masked_fill((age < 0) | (age >= (window or 999)), -torch.inf)
        expected.append(torch.einsum("hts,shd->thd", (scores / size**0.5).softmax(-1), v).flatten(1))
        tiles += [(len(positions) + at, min(per_tile, count - at)) for at in range(0, count, per_tile)]
        positions += range(start, start + count)
        sequences += [row] * count

    layout = AttentionMetadata(
        *(torch.as_tensor(each).int().to(DEVICE) for each in (positions, sequences, tiles, tables)), decoding
    )
    rope = [torch.cat(pair, -1).to(DEVICE, dtype) for pair in [(turns.real, turns.real), (-turns.imag, turns.imag)]]
    norm = HeadNorm(gain.to(DEVICE), 0.01) if normed else None
    qkv = torch.cat(inputs).flatten(1).to(DEVICE)
    parts = torch.stack([qkv.float() - 3, torch.ones_like(qkv), 2 * torch.ones_like(qkv)]) if normed else qkv[None]
    answer = attend(parts, *cache.to(DEVICE), rope, norm, layout, config, window)
    assert_near(answer.cpu(), torch.cat(expected), dtype)


@pytest.mark.parametrize(("layout", "settings"), [("qwen2", {}), ("qwen3", {"head_dim": 16})])
def test_the_graph_runner_gives_hugging_faces_tokens(save_model, layout, settings):
    reference, folder = save_model(layout, num_hidden_layers=2 if GPU else 1, num_key_value_heads=1, **settings)
    scheduler = AsyncScheduler(
        GraphRunner(load_decoder(folder, DEVICE, plain=True), blocks=6, max_num_seqs=3, graphs=GPU),
        max_num_batched_tokens=24,
    )
    if GPU:
        scheduler.runner.warm_up()
    draw = random.Random(0)
    shared = draw.choices(range(300), k=18)
    prompts = [shared + draw.choices(range(300), k=length) for length in (9, 1, 20, 3)] + [[5]]
    sequences = [
        scheduler.add(Sequence(prompt, (12 if GPU else 2) + index, SamplingParams(index % 2, 0.9, seed=index)))
        for index, prompt in enumerate(prompts)
    ]
    while scheduler.busy:
        scheduler.step()
    assert [sequence.reply for sequence in sequences] == [continuation(reference, sequence) for sequence in sequences]


@pytest.mark.parametrize("window", [None, 3])
def test_the_graph_runner_checks_trees_of_guesses(save_model, window):
    sizes = {"num_hidden_layers": 2 if GPU else 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    reference, folder = save_model("mistral", sliding_window=window, intermediate_size=16, vocab_size=24, **sizes)
    runner = GraphRunner(load_decoder(folder, DEVICE, plain=True), blocks=12, max_num_seqs=2, graphs=GPU)
    sequences = [Sequence([user] * (3 + 9 * user), 40 if GPU else 9, SamplingParams(user, seed=1)) for user in range(2)]
    expected = {sequence: continuation(reference, sequence) for sequence in sequences}
    growth = finish(
        SpeculativeScheduler(runner, Oracle(expected, 24), SpeculationPolicy(FREE), max_num_batched_tokens=6), sequences
    )
    assert [sequence.reply for sequence in sequences] == list(expected.values()) and max(growth) > 2


def test_the_graph_runner_rests_from_guessing_and_takes_it_up_again(save_model):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 16}
    reference, folder = save_model("llama", vocab_size=24, hidden_size=16, **sizes)
    runner, policy = (
        GraphRunner(load_decoder(folder, DEVICE, plain=True), blocks=3, max_num_seqs=1, graphs=GPU),
        SpeculationPolicy(FREE),
    )
    sequence, policy.poor_steps = Sequence([1, 2, 3], 18), 99
    expected = continuation(reference, sequence)
    growth = finish(SpeculativeScheduler(runner, Oracle({sequence: expected}, 24), policy), [sequence])
    assert sequence.reply == expected and growth[:8] == [1] * 8 and max(growth) > 1


@pytest.mark.skipif(not GPU, reason="needs an NVIDIA GPU")
def test_graphs_survive_another_engines_end_and_torch_compiles_clean_up(tiny):
    def reply(llm):
        return llm.generate("Hello there, how are you?", 8)[0].token_ids

    first, second = LLM(tiny.folder), LLM(tiny.folder)
    assert reply(first) == (expected := reply(second))
    del first
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # as `torch.compile` does before it captures a graph
    torch.cuda.empty_cache()
    assert reply(second) == expected
