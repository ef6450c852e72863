import pytest
import torch

from engines.adapters import load_engine
from engines.adapters.availability import why_missing
from engines.protocol import Capacity, Job, Request, take_from


@pytest.mark.parametrize("name", ["ort-genai", "llama-cpp", "ort-genai+int4", "llama-cpp+int4"])
def test_a_peer_runs_the_model_that_it_was_given(save_model, monkeypatch, tmp_path, name):
    if reason := why_missing(name):
        pytest.skip(f"{name} {reason}")
    monkeypatch.setenv("TPS_DEVICE", "cpu")
    monkeypatch.setenv("TPS_CACHE", str(tmp_path / "cache"))
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 1}
    reference, folder = save_model("llama", max_position_embeddings=512, **sizes)
    prompt = torch.randint(300, (300,), generator=torch.Generator().manual_seed(0)).tolist()
    with load_engine(name, str(folder), Capacity(1, 8)) as engine:  # too small, so it must grow
        reply = engine.complete(Request(prompt, 30)).tokens
        forced = engine.complete(Request(prompt[:1], 299, forced=tuple(prompt[1:])))
    loss = -sum(noted[0][1] for noted in forced.logprobs) / 299
    logits = reference(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    assert (logits.amax(-1) - logits[range(30), reply]).mean() < (1 if "int4" in name else 0.2)
    expected = reference(torch.tensor([prompt]), labels=torch.tensor([prompt])).loss.item()
    assert loss == pytest.approx(expected, rel=0.03 if "int4" in name else 0.01)


def test_llama_cpp_keeps_the_requests_of_a_batch_apart(save_model, monkeypatch, tmp_path):
    if reason := why_missing("llama-cpp"):
        pytest.skip(f"llama-cpp {reason}")
    monkeypatch.setenv("TPS_DEVICE", "cpu")
    monkeypatch.setenv("TPS_CACHE", str(tmp_path / "cache"))
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 1}
    reference, folder = save_model("llama", **sizes)
    jobs = [Job(Request(list(range(user, 9 * user)), 3 * user)) for user in range(1, 6)]
    with load_engine("llama-cpp", str(folder), Capacity(3, 40)) as engine:
        engine.run(take_from(list(jobs)))
    for job in jobs:
        logits = reference(torch.tensor([job.request.prompt + job.tokens])).logits[0, len(job.request.prompt) - 1 : -1]
        assert len(job.tokens) == job.request.max_new_tokens
        assert (logits.amax(-1) - logits[range(len(logits)), job.tokens]).mean() < 0.2
