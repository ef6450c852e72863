"""The check, judged by the subtle faults that it catches. With a GPU, the Triton path runs TPS_MODEL on the card."""

import json
import math
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, TopPLogitsWarper

from engines.adapters import load_engine
from engines.checkpoints import rounded_checkpoint
from engines.mini import sampling
from engines.mini.weights import load_decoder
from engines.models import CPU_MODEL, model_name
from engines.protocol import Capacity, Details, Request
from helpers.measure import agreement, harness
from helpers.measure.reference import Reference
from helpers.measure.timing import time_pass
from helpers.measure.workloads import Workload, prompt_of_length

GPU = torch.cuda.is_available()
FAULTS = ["RoPE off by one", "last attention skipped", "last 3 layers dropped"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


@contextmanager
def checker(engine, users=1, reply_tokens=16, prompt_tokens=None):
    """Yields a function from a seed, which picks the prompts, to the check's verdict on that engine."""
    with engine:
        reference = Reference(engine.model.folder)
        reference.round_like(engine.details)
        logprobs, known = reference.logprobs, {}

        def remembered(*arguments):  # the check's probes are the same for every seed
            if (key := repr(arguments)) not in known:
                known[key] = logprobs(*arguments)
            return known[key]

        reference.logprobs = remembered

        def verdict(seed):
            prompts = [prompt_of_length(engine.model, 64, seed * users + user) for user in range(users)]
            if prompt_tokens:  # a few tokens of the text, without the chat template that ends every prompt
                prompts = [prompt[-14 - prompt_tokens : -14] for prompt in prompts]
            workload = Workload("chat", "custom", [Request(prompt, reply_tokens) for prompt in prompts], users)
            evidence = agreement.gather_evidence(engine, workload, time_pass(engine, workload).output)
            return agreement.judge(reference, evidence, engine.details)

        yield verdict


def assert_healthy_pass_and_faults_fail(verdict, plant, faulty_seeds=(0, 1)):
    healthy = [verdict(seed) for seed in range(10)]
    print("healthy:", *(f"{each['logprob_error']:.2f}" for each in healthy))
    assert all(each["passed"] for each in healthy), healthy
    for fault in FAULTS:
        with pytest.MonkeyPatch.context() as patch:
            plant(patch, fault)
            faulty = [verdict(seed) for seed in faulty_seeds]
        print(f"{fault}:", *(f"{each['logprob_error']:.1f}" for each in faulty))
        assert not any(each["passed"] for each in faulty), (fault, faulty)


def plant_in_compiled_step(patch, fault):
    """The compiled function itself runs, on arguments that make it compute what the faulty source would."""
    from engines.mini.cpu import runner

    run_step = runner.run_step

    def faulty(weights, cache, tokens, slots, states, threads):
        tiles = weights.tiles[weights.matrices["start"][-4] : weights.matrices["start"][-3]]  # the last layer's `out`
        saved = tiles.copy()
        if len(tokens) > len(states):  # a prefill stays healthy, so that the fault is a subtle one
            pass
        elif fault == "RoPE off by one":  # one more slot in front, which a window then hides
            weights = weights._replace(windows=np.full_like(weights.windows, slots.shape[1]))
            slots, tokens = np.pad(slots, [(0, 0), (1, 0)]), tokens + np.array([0, 1, 0])
        elif fault == "last attention skipped":
            tiles[:] = 0
        elif fault == "last 3 layers dropped":
            weights = weights._replace(windows=weights.windows[:-3])
        logits = run_step(weights, cache, tokens, slots, states, threads)
        tiles[:] = saved
        if fault == "fourth lane":
            logits[3::4] *= 1.05  # which changes no greedy token
        return logits

    patch.setattr(runner, "run_step", faulty)


@contextmanager
def broken(model, fault):
    with pytest.MonkeyPatch.context() as patch:
        if fault == "last attention skipped":
            out = model.blocks[-1].out
            if hasattr(out, "weight"):  # the Triton kernels read a layer's tensors, and never call it
                name = "scale_zero" if hasattr(out, "scale_zero") else "weight"
                patch.setitem(vars(out), name, torch.zeros_like(getattr(out, name)))
            else:
                patch.setitem(vars(out), "forward", lambda x: 0)
        elif fault == "last 3 layers dropped":
            patch.setitem(vars(model), "blocks", model.blocks[:-3])
        yield patch


def test_the_compiled_cpu_step(monkeypatch):
    monkeypatch.setenv("TPS_DEVICE", "cpu")
    with checker(load_engine("mini+int8", CPU_MODEL), reply_tokens=8) as verdict:
        assert_healthy_pass_and_faults_fail(verdict, plant_in_compiled_step)


@pytest.mark.parametrize("name", ["mini+bf16+eager", *["mini+fp16+eager"] * GPU])
def test_the_sixteen_bit_path(name):
    engine = load_engine(name, model_name() if GPU else CPU_MODEL)
    runner = engine.engine.runner
    run, rope = runner.run, runner.model.rope

    def plant(patch, fault):
        def faulty(chunks):
            with broken(runner.model, fault if chunks[0].is_decode else None) as during_step:
                if fault == "RoPE off by one" and chunks[0].is_decode:
                    during_step.setitem(vars(runner.model), "rope", lambda positions: rope(positions + 1))
                return run(chunks)

        patch.setattr(runner, "run", faulty)

    with checker(engine, reply_tokens=32 if GPU else 8) as verdict:
        assert_healthy_pass_and_faults_fail(verdict, plant, faulty_seeds=range(2 if GPU else 1))


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
@pytest.mark.parametrize("name", ["mini+bf16", "mini+fp16", "mini+int8", "mini+int4"] if GPU else ["mini+fp16"])
def test_the_triton_path(name, save_model):
    from engines.mini.gpu.runner import GraphRunner

    if GPU:
        engine, sizes = load_engine(name, model_name()), {"reply_tokens": 32}
    else:  # Triton's interpreter is slow, so the model is as small as the faults allow
        heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 4}
        _, folder = save_model("llama", hidden_size=16, intermediate_size=16, **heads)
        engine, sizes = load_engine(name, str(folder)), {"users": 2, "reply_tokens": 2, "prompt_tokens": 3}
        engine.engine.runner = GraphRunner(load_decoder(folder, dtype=torch.float16, plain=True), 12, 2, graphs=False)
    runner = engine.engine.runner
    forward = runner.forward

    def plant(patch, fault):
        def faulty(x, metadata):
            with broken(runner.model, fault if metadata.decode_only else None) as during_step:
                if fault == "RoPE off by one" and metadata.decode_only:
                    during_step.setattr(runner, "rope", [table.roll(-1, 0) for table in runner.rope])
                elif fault == "last 3 layers dropped" and metadata.decode_only:
                    config = runner.model.config
                    during_step.setitem(vars(runner.model), "config", replace(config, windows=config.windows[:-3]))
                    during_step.setattr(runner, "cache", runner.cache[:, :-3])
                return forward(x, metadata)

        runner.allocate(runner.blocks)  # which drops the graphs that were captured before the fault
        patch.setattr(runner, "forward", faulty)

    with checker(engine, **sizes) as verdict:
        assert_healthy_pass_and_faults_fail(verdict, plant, faulty_seeds=range(10 if GPU else 1))


def test_every_lane_of_a_batch_is_checked(monkeypatch):
    monkeypatch.setenv("TPS_DEVICE", "cpu")
    with checker(load_engine("mini+int8", "random:tiny", Capacity(32, 80)), users=32, reply_tokens=4) as verdict:
        assert verdict(0)["passed"]
        plant_in_compiled_step(monkeypatch, "fourth lane")
        assert not verdict(0)["passed"]


def test_bench_refuses_a_faulty_step_and_its_perplexity_shows_the_fault(monkeypatch, tps):
    monkeypatch.setenv("TPS_DEVICE", "cpu")
    monkeypatch.setattr(agreement, "EVALUATION_TOKENS", 128)
    plant_in_compiled_step(monkeypatch, "last 3 layers dropped")
    options = ["--workload=chat", f"--model={CPU_MODEL}", "--quick", "--rounds=1", "--json"]
    status, out, err = tps("bench", "--engine=mini+int8", *options)
    found = json.loads(out)[0]["agreement"]
    assert status == 1 and "mini+int8 disagrees" in err.splitlines()[-1]
    assert not found["passed"] and found["perplexity"] > 1.2 * found["reference_perplexity"]


@pytest.mark.parametrize("name", ["hf", "hf+ngram", "hf+draft", "mini", "mini+ngram", "onnx", "onnx+ngram", "mini+tp2"])
def test_a_forced_text_gets_hugging_faces_perplexity_from_every_engine(name, tiny, monkeypatch):
    monkeypatch.setenv("TPS_DEVICE", "cpu")
    monkeypatch.setenv("TPS_DRAFT", "random:tiny")
    monkeypatch.setattr(agreement, "EVALUATION_TOKENS", 60)
    tokens = torch.tensor([agreement.evaluation_tokens(tiny)])
    expected = AutoModelForCausalLM.from_pretrained(tiny.folder, dtype=torch.float32)(tokens, labels=tokens).loss
    with load_engine(f"{name}+fp32", "random:tiny") as engine:
        assert agreement.perplexity(engine) == pytest.approx(math.exp(expected.item()), rel=1e-4)


def test_quantized_engines_are_held_to_their_own_weights_and_random_weights_get_no_perplexity():
    run = harness.measure(["mini+int4", "mini+int8", "mini"], ["chat"], "random:tiny", quick=True, rounds=1)
    assert all(result["agreement"]["passed"] and "perplexity" not in result["agreement"] for result in run)
    assert run[0]["agreement"]["worst_gap"] > 10 * run[0]["agreement"]["rounding_error"]  # from the original weights


def test_an_engine_that_shows_only_tokens_is_held_to_a_gap_well_under_one():
    engine = load_engine("mini+bf16", "random:tiny")
    engine.details = replace(engine.details, shows_logits=False)
    with checker(engine, reply_tokens=64) as verdict:
        healthy = verdict(0)
        assert healthy["passed"] and "logprob_error" not in healthy
        assert agreement.MARGINS["bf16"].token_gap * healthy["rounding_error"] < 0.5
        engine.engine.runner.model.frequencies *= 1.05
        assert not verdict(0)["passed"]


@pytest.mark.parametrize("fault", [None, {"temperature": 0.0}, {"temperature": 0.3}, {"top_p": 1.0}, {"top_p": 0.3}])
def test_sampled_fails_an_engine_that_ignores_a_setting(monkeypatch, fault):
    batch_settings = sampling.batch_settings

    def faulty(draws):
        return batch_settings([draw._replace(params=replace(draw.params, **fault or {})) for draw in draws])

    monkeypatch.setenv("TPS_DEVICE", "cpu")
    monkeypatch.setattr(sampling, "batch_settings", faulty)
    (result,) = harness.measure(["mini+fp32"], ["sampled"], "random:tiny", quick=True, rounds=1)
    assert result["agreement"]["passed"] == (fault is None)


@pytest.mark.parametrize(("temperature", "top_p"), [(0.8, 0.95), (2.0, 0.5), (0.3, 0.01)])
def test_the_nucleus_is_the_one_that_transformers_keeps(temperature, top_p):
    logits = 3 * torch.randn(1, 200, generator=torch.Generator().manual_seed(0))
    kept = TopPLogitsWarper(top_p)(None, logits / temperature).isfinite()
    assert torch.equal(logits >= agreement.nucleus_floor(logits, Request([], 1, (), temperature, top_p)), kept)


@pytest.mark.parametrize(("file_format", "distance"), [("fp8", 0.04), ("awq", 0.12)])
def test_the_reference_takes_on_a_vendors_rounded_weights(tiny, file_format, distance):
    reference = Reference(tiny.folder)
    original = {name: weight.clone() for name, weight in reference.model.named_parameters()}
    reference.round_like(Details("bf16", rounded_folder=str(rounded_checkpoint(tiny.folder, file_format))))
    for name, weight in reference.model.named_parameters():
        moved = (weight - original[name]).norm() / original[name].norm()
        assert distance / 2 < moved < distance if name.endswith("_proj.weight") else moved == 0
