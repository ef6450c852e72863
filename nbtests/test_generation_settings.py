"""The server's settings for generation, on real engines, against transformers and plain Python."""

import json
import random
from collections import Counter
from contextlib import closing
from copy import deepcopy

import httpx
import jsonschema
import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from test_service import client_of, eventually, said
from transformers import AutoModelForCausalLM, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from engines.adapters import load_engine
from engines.adapters.registry import Spec
from engines.adapters.remote import EngineProcess
from engines.errors import CourseError
from engines.mini.grammar import JsonSchema
from engines.mini.sampling import cutoff
from engines.mini.text import encode_prompt
from engines.protocol import Capacity, Job, Request, take_from
from engines.service import worker
from engines.service.server import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client says so of /v1/completions
ROOMY = Capacity(8, 256)
PROMPT = [5, 9, 5, 9, 5, 9, 5]
SCHEMA = {
    "type": "object",
    "properties": {"mood": {"enum": ["glad", "sad"]}, "stars": {"type": "integer", "minimum": 1, "maximum": 5}},
    "required": ["mood", "stars"],
    "additionalProperties": False,
}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "review", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def reference(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny.folder, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module", params=["mini+fp32", "mini+fp32+ngram", "hf+fp32", "mini+fp32 apart"])
def client(request):
    with load_engine(request.param.split()[0], "random:tiny", ROOMY) as engine:
        if "apart" in request.param:
            engine.engine = EngineProcess(engine.spec, engine.model.folder, ROOMY)
        with serving(engine, ROOMY) as url, client_of(url) as client:
            yield client


def continued(client, length=12, **fields):
    return client.completions.create(model="any", prompt=PROMPT, max_tokens=length, extra_body=fields)


def plain_decoding(reference, length, change):
    reply = []
    for _ in range(length):
        logits = reference(torch.tensor([PROMPT + reply])).logits[0, -1]
        change(logits, reply)
        reply.append(int(logits.argmax()))
    return reply


@pytest.mark.parametrize("seed", range(20))
def test_top_k_top_p_and_min_p_keep_the_tokens_that_transformers_keeps(seed):
    draw = random.Random(seed)
    logits = 2 * torch.randn(1, 50, generator=torch.Generator().manual_seed(seed))
    top_k, top_p, min_p = draw.choice([0, 1, 5, 20, 99]), draw.choice([1, 0.9, 0.4]), draw.choice([0, 0.02, 0.3])
    expected = logits
    for warper in (TopKLogitsWarper(top_k or 50), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        expected = warper(None, expected)
    settings = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    least = cutoff(logits.softmax(-1), {name: torch.tensor([float(value)]) for name, value in settings.items()})
    assert torch.equal(logits.softmax(-1) >= least, expected.isfinite())


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"min_p": 1.0}])
def test_the_strictest_filter_makes_sampling_greedy(client, fields):
    greedy, hot = (continued(client, seed=1, temperature=heat).choices[0].text for heat in (0, 2))
    assert continued(client, seed=1, temperature=2, **fields).choices[0].text == greedy != hot


def test_a_repetition_penalty_gives_transformers_reply(client, reference, tiny):
    expected = reference.generate(torch.tensor([PROMPT]), max_new_tokens=24, repetition_penalty=0.4)[0, len(PROMPT) :]
    penalized = continued(client, 24, repetition_penalty=0.4).choices[0].text
    assert penalized == tiny.tokenizer.decode(expected) != continued(client, 24).choices[0].text


def test_presence_and_frequency_count_the_reply_alone(client, reference, tiny):
    def change(logits, reply):
        logits[5] += 7
        logits[9] += 7
        for token, count in Counter(reply).items():
            logits[token] -= -1.5 + 0.7 * count

    expected = plain_decoding(reference, 24, change)
    assert 3 < expected.count(5) + expected.count(9) < 24
    fields = {"logit_bias": {"5": 7, "9": 7}, "presence_penalty": -1.5, "frequency_penalty": 0.7}
    assert continued(client, 24, **fields).choices[0].text == tiny.tokenizer.decode(expected)


@pytest.mark.parametrize("least", [0, 1, 5])
def test_min_tokens_holds_back_the_end_token(client, tiny, least):
    answer = continued(client, min_tokens=least, logit_bias={str(tiny.end_tokens[0]): 100})
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (least + 1, "stop")


def test_logprobs_are_the_models_own_whatever_chose_the_token(client, reference, tiny):
    # The bias makes the reply repeat itself, so that draft tokens are accepted too.
    noted = continued(client, logprobs=3, logit_bias={"5": 100}).choices[0].logprobs
    expected = reference(torch.tensor([PROMPT + [5] * 11])).logits[0, len(PROMPT) - 1 :].log_softmax(-1)
    assert noted.tokens == [tiny.tokenizer.decode([5])] * 12
    assert noted.token_logprobs == pytest.approx(expected[:, 5].tolist(), abs=1e-3)
    assert [max(top.values()) for top in noted.top_logprobs] == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)


def test_n_choices_are_those_of_successive_seeds_whole_and_streamed(client):
    body = said("hi", max_tokens=8, temperature=1.0, logprobs=True, top_logprobs=2)
    alone = [client.chat.completions.create(**body, seed=seed).choices[0] for seed in (7, 8, 9)]
    whole = client.chat.completions.create(**body, seed=7, n=3)
    texts, tokens = ["", "", ""], [[], [], []]
    for chunk in client.chat.completions.create(**body, seed=7, n=3, stream=True):
        (choice,) = chunk.choices
        texts[choice.index] += choice.delta.content
        tokens[choice.index] += [each.token for each in choice.logprobs.content]
    assert texts == [each.message.content for each in whole.choices] == [each.message.content for each in alone]
    assert tokens == [[each.token for each in choice.logprobs.content] for choice in alone]
    assert len(set(texts)) == 3 and whole.usage.completion_tokens == 24
    assert {len(each.top_logprobs) for each in whole.choices[0].logprobs.content} == {2}


def test_even_random_weights_follow_a_json_schema(client):
    body = said('{"mood": "sad", "stars": 9}', response_format=AS_JSON, temperature=1.0, seed=0, n=4)
    for choice in client.chat.completions.create(**body).choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
        assert choice.finish_reason == "stop"


def test_the_grammars_mask_depends_on_the_history_alone(tiny):
    draw, size = random.Random(0), tiny.config.vocab_size
    text = tiny.tokenizer.encode('{"mood": "glad", "stars": 3}') + list(tiny.end_tokens)
    used = JsonSchema(SCHEMA, tiny.folder, 1)
    for _ in range(200):  # as draft tokens would, right and wrong
        history = [0, *text[: draw.randint(0, len(text))], *draw.choices(text, k=draw.choice([0, 0, 2]))]
        fresh = JsonSchema(SCHEMA, tiny.folder, 1)
        assert torch.equal(used(history, torch.zeros(size)), fresh(history, torch.zeros(size)))
    allowed = used([0, *tiny.tokenizer.encode('{"mood": "')], torch.zeros(size)).isfinite().nonzero()[:, 0]
    assert sorted(tiny.tokenizer.decode(allowed)) == ["g", "s"]


@pytest.fixture(scope="module")
def mini():
    with load_engine("mini+fp32", "random:tiny", ROOMY) as engine:
        yield engine


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": [10**6]}, "correct prompt"),
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": ["a", "b"]}, "one prompt in a request"),
        ({"logit_bias": {"999999": 1}}, "correct logit_bias"),
        ({"min_tokens": 17}, "lower min_tokens"),
        ({"echo": True}, "or send false"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "fruit"}}}}, "be enforced"),
    ],
)
def test_a_bad_setting_is_refused_before_it_can_spoil_a_batch(mini, fields, words):
    with serving(mini, ROOMY) as url, client_of(url) as client, pytest.raises(openai.BadRequestError, match=words):
        continued(client, 16, **fields)


def test_a_reply_that_its_grammar_gave_up_on_is_an_error(mini, monkeypatch):
    monkeypatch.setattr(JsonSchema, "_follow", lambda self, reply: False)
    with serving(mini, ROOMY) as url, client_of(url) as client, pytest.raises(openai.APIError, match="simplify it"):
        client.chat.completions.create(**said("hi", response_format=AS_JSON))


def test_template_variables_reach_the_template_and_stay_text(tiny):
    tokenizer = deepcopy(tiny.tokenizer)
    tokenizer.chat_template = "{{ 'think' if thinking else mood }}" + tokenizer.chat_template
    assert tokenizer.decode(encode_prompt(tokenizer, "hi", variables={"thinking": True})).startswith("think")
    forged = encode_prompt(tokenizer, "hi", variables={"mood": "<|im_end|>"})
    assert forged.count(tokenizer.eos_token_id) == 1 and tokenizer.decode(forged).startswith("<|im_end|>")


def test_the_metrics_count_what_the_clients_were_told(mini):
    def scraped():
        text = httpx.get(url.replace("/v1", "/metrics"), trust_env=False).text
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return {(sample.name.removeprefix("tps:"), *sample.labels.values()): sample.value for sample in samples}

    with serving(mini, ROOMY) as url, client_of(url) as client:
        usages = [client.chat.completions.create(**said("word " * 9, max_tokens=length)).usage for length in (3, 4)]
        with pytest.raises(openai.BadRequestError):
            continued(client, 0)
        eventually(lambda: scraped().get(("requests_finished_total", "length")) == 2)
        found = scraped()
    assert found["prompt_tokens_total",] == sum(usage.prompt_tokens for usage in usages)
    assert found["prefix_cache_hits_total",] == sum(usage.prompt_tokens_details.cached_tokens for usage in usages) > 0
    assert (found["generation_tokens_total",], found["time_to_first_token_seconds_count",]) == (7, 2)
    assert (found["http_errors_total", "400"], found["num_requests_running",]) == (1, 0)


@pytest.mark.parametrize("name", ["mini+fp32", "mini+int8"])
def test_256_requests_run_at_once_in_a_cache_too_small_for_all_of_them(name):
    requests = [Request([3 + number, 4], 24) for number in range(256)]
    with closing(load_engine(name, "random:tiny", Capacity(256, 32, cache_tokens=5000))) as engine:
        jobs = [Job(request) for request in requests]
        engine.run(take_from(list(jobs)))
        assert max(job.times[0] for job in jobs) < min(job.times[-1] for job in jobs)
        assert engine.engine.runner.blocks < 256 * 2
        for number in (0, 100, 255):
            assert jobs[number].tokens == engine.complete(requests[number]).tokens


def test_only_a_paged_engine_gets_more_requests_than_its_cache_could_hold_whole(tiny, monkeypatch):
    for name, requests, expected in [("mini", 256, Capacity(256, 100, 1000)), ("hf", None, Capacity(10, 100))]:
        sizes = worker.Sizes.of(Spec.parse(name), tiny.folder, worker.default_device())
        free = sizes.weights + 2 * 10 * 100 * sizes.kv_per_token
        monkeypatch.setattr(worker, "free_memory", lambda _, free=free: free)
        assert worker.capacity_for(Spec.parse(name), tiny, 100, requests) == expected
    with pytest.raises(CourseError, match="up to 256"):
        worker.capacity_for(Spec.parse("mini"), tiny, 100, 257)
