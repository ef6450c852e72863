"""The CPU's compiled kernels, against float64 arithmetic and Hugging Face with the same rounded weights."""

import os
import random
import signal
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from speculating import FREE, Oracle, continuation, finish
from test_mini import LAYOUTS

from engines.checkpoints import rounded_checkpoint
from engines.errors import CourseError
from engines.mini import LLM, rounding, sampling
from engines.mini.cpu.attention import exp
from engines.mini.cpu.layers import narrowest
from engines.mini.cpu.matmul import TiledLinear
from engines.mini.cpu.runner import CompiledRunner
from engines.mini.cpu.sampling import sample_compiled
from engines.mini.cpu.tasks import ThreadCount
from engines.mini.sampling import Draw, SamplingParams, choose
from engines.mini.scheduler import Scheduler
from engines.mini.sequence import Sequence
from engines.mini.speculation.loop import SpeculativeScheduler
from engines.mini.speculation.policy import SpeculationPolicy
from engines.mini.weights import load_decoder
from helpers import load_engine

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TOLERANCES = {"fp32": 2e-6, "bf16": 2e-6, "fp16": 2e-6, "int8": 2e-4, "int4": 2e-4}


def relative_error(form, x, weight, bias=None, group=64):
    if form in FLOATS:
        stored = exact = weight.to(FLOATS[form])
    else:
        stored = rounding.round_rows(weight) if form == "int8" else rounding.round_to_groups(weight, 4, group)
        exact = rounding.dequantize(*stored)
    expected = x.double() @ exact.double().T + (0 if bias is None else bias)
    found = TiledLinear(stored, bias, bits=4 if form == "int4" else 8)(x)
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize("form", TOLERANCES)
def test_a_matmul_of_any_shape_and_size_of_input(form):
    draw, _ = random.Random(0), torch.manual_seed(0)
    for count in range(1, 15):
        group = draw.choice([64, 128])
        outputs, inputs = draw.randint(8, 100), draw.randint(1, 400) if form in FLOATS else group * draw.randint(1, 6)
        x = torch.randn(count, inputs) * 10.0 ** torch.randint(-6, 7, (count, 1))
        bias = torch.randn(outputs) if count % 3 else None
        assert relative_error(form, x, torch.randn(outputs, inputs), bias, group) < TOLERANCES[form]


@pytest.mark.parametrize("dtype", FLOATS.values())
def test_float_weights_keep_every_bit_and_take_no_more_room_than_they_need(dtype):
    torch.manual_seed(0)
    sizes = torch.logspace(-7, 3, 64) if dtype == torch.float16 else torch.logspace(-30, 30, 64)
    weight = (torch.randn(32, 64) * sizes).to(dtype).float()
    layer = TiledLinear(narrowest(weight))
    assert torch.equal(layer(torch.eye(64)), weight.T)
    assert layer.tiles.nbytes == weight.numel() * dtype.itemsize


@pytest.mark.parametrize("form", ["int8", "int4"])
@pytest.mark.parametrize("inputs", [128, 1536, 28672])
def test_sums_do_not_overflow_when_every_term_is_at_its_largest(form, inputs):
    x = torch.tensor([[1.0], [-1.0]]).expand(2, inputs)
    assert relative_error(form, x, torch.ones(32, inputs), group=128) < 2e-3


@pytest.mark.parametrize("biased", [False, True])
def test_a_long_prompt_in_bf16_on_a_cpu_that_has_it(monkeypatch, biased):
    monkeypatch.setattr("engines.mini.cpu.matmul.NATIVE_BF16", True)
    torch.manual_seed(0)
    x, weight, bias = torch.randn(300, 64).bfloat16(), torch.randn(40, 64), torch.randn(40) if biased else None
    assert relative_error("bf16", x, weight, bias) < 0.01


def test_an_input_of_zeros_gives_the_bias():
    bias = torch.randn(32)
    assert torch.equal(TiledLinear(rounding.round_rows(torch.randn(32, 64)), bias)(torch.zeros(1, 64))[0], bias)


@pytest.mark.parametrize("width", [60, 128])
def test_an_input_of_another_width_is_refused(width):
    with pytest.raises(ValueError, match="takes 64 inputs"):
        TiledLinear(rounding.round_rows(torch.randn(32, 64)))(torch.zeros(1, width))


def test_exp():
    points = np.linspace(-87, 87, 2001, dtype=np.float32)
    call = numba.njit(lambda x: exp(x))  # only compiled code can call a kernel
    np.testing.assert_allclose(list(map(call, points)), np.exp(points.astype(float)), rtol=1e-5)
    assert 0 <= call(np.float32(-1e30)) < 1e-37


@pytest.mark.parametrize("seed", range(10))
def test_the_compiled_sampler_chooses_the_tokens_of_the_plain_one(seed):
    draw = random.Random(seed)
    logits = 3 * torch.randn(100, draw.choice([5, 300]), generator=torch.Generator().manual_seed(seed))
    logits[:, 1] = -torch.inf
    logits[:, 2] = logits[:, 3]
    choices = {"temperature": [0, 1e-9, 0.7, 2], "top_p": [1, 0.9, 0.3], "top_k": [0, 1, 4, 999], "min_p": [0, 0.1, 1]}
    rules = [{name: draw.choice(values) for name, values in choices.items()} for _ in logits]
    draws = [Draw(SamplingParams(**rule), position) for position, rule in enumerate(rules)]
    assert choose(logits, draws, sample_compiled) == choose(logits, draws)
    with pytest.raises(CourseError, match="not finite"):
        choose(logits[:1] * torch.nan, [Draw(SamplingParams(1.0), 0)], sample_compiled)


def test_a_sampling_rule_that_the_compiled_sampler_lacks_is_still_followed(monkeypatch):
    monkeypatch.setattr(sampling, "sample", lambda logits, settings: settings["always"].long())
    settings = sampling.batch_settings([Draw(SamplingParams(1.0), 0)]) | {"always": np.array([7.0])}
    assert sample_compiled(torch.zeros(1, 300), settings) == [7]


def rounded(reference, form):
    """Hugging Face's model with its matrices quantized and dequantized. The head always has 8 bits."""
    for name, layer in reference.named_modules():
        if isinstance(layer, torch.nn.Linear):  # a new parameter, because a tied embedding stays unrounded
            four_bits = form == "int4" and name != "lm_head"
            parts = rounding.round_to_groups(layer.weight, 4, 64) if four_bits else rounding.round_rows(layer.weight)
            layer.weight = torch.nn.Parameter(rounding.dequantize(*parts), requires_grad=False)
    return reference


def assert_follows(reference, runner, tolerance):
    draw, scheduler = random.Random(0), Scheduler(runner, max_num_batched_tokens=24)
    runner.cache.fill_(torch.nan)
    for index, length in enumerate([1, 30, 17, 5]):
        scheduler.add(Sequence(draw.choices(range(300), k=length), 9 + 3 * index))
    while scheduler.busy:
        grown = scheduler.step()
        for sequence, logits in zip(grown, runner.model.logits(runner.hidden_states) if grown else [], strict=True):
            expected = reference(torch.tensor([sequence.prompt + sequence.reply[:-1]])).logits[0, -1]
            torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)
            assert expected[sequence.reply[-1]] > expected.max() - 2 * tolerance


@pytest.mark.parametrize(("layout", "settings"), LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_hugging_faces_states_and_tokens(save_model, layout, settings):
    reference, folder = save_model(layout, **settings)
    assert_follows(reference, CompiledRunner(load_decoder(folder), blocks=7, max_num_seqs=3), 2e-4)


@pytest.mark.parametrize("form", ["int8", "int4"])
def test_quantized_steps_give_the_states_of_their_rounded_weights(save_model, form):
    reference, folder = save_model("qwen2", **SIZES)
    reference = rounded(reference, form)
    stored = rounded_checkpoint(folder, "awq", 64) if form == "int4" else folder
    assert_follows(reference, CompiledRunner(load_decoder(stored, int8=True), blocks=7, max_num_seqs=3), 0.01)


def test_long_prompts_take_the_eager_path_and_share_its_cache(save_model, monkeypatch):
    monkeypatch.setattr("engines.mini.cpu.runner.FEW_TOKENS", 4)
    monkeypatch.setattr("engines.mini.cpu.runner.SHORT_CONTEXT", 20)
    reference, folder = save_model("llama")
    assert_follows(reference, CompiledRunner(load_decoder(folder), blocks=7, max_num_seqs=3), 2e-4)


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_the_threads_that_run_do_the_work_of_those_that_do_not(save_model, monkeypatch, threads):
    """The step is divided among more threads than there are, so some begin only when the others have finished."""
    monkeypatch.setattr("engines.mini.cpu.tasks.share_threads", lambda most: threads)
    reference, folder = save_model("llama")
    assert_follows(reference, CompiledRunner(load_decoder(folder), blocks=7, max_num_seqs=3), 2e-4)


@pytest.mark.parametrize(("free_cores", "expected"), [(8, 8), (7.5, 8), (4, 4), (0.3, 1)])
def test_a_busy_machine_gets_fewer_threads_and_all_of_them_return_afterwards(monkeypatch, free_cores, expected):
    monkeypatch.setattr("engines.mini.cpu.tasks.share_threads", lambda most: min(most, 8))
    count, used = ThreadCount(), []
    for step in range(3000):  # of 10 ms each, and the machine is busy for the first 20 seconds
        used.append(count.choose(step / 100))
        count.record(used[-1], (step + 1) / 100, 0.01, 0.01 * min(used[-1], free_cores if step < 2000 else 8))
    assert used[:2000].count(expected) > 1800 and set(used[2400:]) == {8}


@pytest.mark.parametrize("token", [-1, 300])
def test_a_token_outside_the_vocabulary_is_refused(save_model, token):
    scheduler = Scheduler(CompiledRunner(load_decoder(save_model("llama")[1]), blocks=1))
    scheduler.add(Sequence([token], 1))
    with pytest.raises(IndexError, match="vocabulary of 300"):
        scheduler.step()


@pytest.mark.parametrize("window", [None, 3])
def test_trees_of_guesses_leave_greedy_and_sampled_replies_alone(save_model, window):
    reference, folder = save_model("mistral", sliding_window=window, vocab_size=24)
    runner = CompiledRunner(load_decoder(folder), blocks=7, max_num_seqs=3)
    runner.cache.fill_(torch.nan)
    sequences = [Sequence([user] * (3 + 9 * user), 20, SamplingParams(user % 2, 0.9, seed=1)) for user in range(3)]
    expected = {sequence: continuation(reference, sequence) for sequence in sequences}
    growth = finish(
        SpeculativeScheduler(runner, Oracle(expected, 24), SpeculationPolicy(FREE), max_num_batched_tokens=40),
        sequences,
    )
    assert [sequence.reply for sequence in sequences] == list(expected.values()) and max(growth) > 2


@pytest.mark.parametrize("options", ["", "+int8", "+int4", "+int8+ngram", "+eager", "+int8+bf16"])
def test_which_engines_get_the_compiled_step(monkeypatch, options):
    monkeypatch.setenv("TPS_DEVICE", "cpu")
    with load_engine(f"mini{options}", "random:tiny") as loaded:
        assert isinstance(loaded.engine.runner, CompiledRunner) != options.endswith(("eager", "bf16"))
        assert len(loaded.complete(loaded.model.request("Hello", 4)).tokens) == 4


def test_a_processor_without_wide_vectors_is_right_too_and_the_thread_count_is_kept():
    script = (
        "import torch, test_native as tests; from engines.mini.cpu.tile import TILE;"
        "[tests.test_a_matmul_of_any_shape_and_size_of_input(form) for form in tests.TOLERANCES];"
        "print(TILE, torch.get_num_threads())"
    )
    settings = {"NUMBA_CPU_NAME": "generic", "OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "3"}
    run = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert run.stdout.split() == ["16", "1"]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that sends a signal")
@pytest.mark.parametrize("eager", [False, True])
def test_an_interrupt_during_compiled_code_is_still_an_interrupt(tiny, eager):
    llm = LLM(tiny.folder, device="cpu", eager=eager)
    llm.generate("Hello", 2)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for attempt in range(1, 21):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.003 * attempt)
                llm.generate("Hello", 2000)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
