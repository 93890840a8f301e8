"""Over a real socket, with OpenAI's own client."""

import http.client
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from dataclasses import replace

import openai
import pytest
import uvicorn

from fairdraw.errors import UserError
from fairdraw.language import Engine, generate, load_model
from fairdraw.server import create_app, serve
from fairdraw.server.errors import Refusal
from fairdraw.server.guards import MAX_BODY_BYTES, RateLimit
from fairdraw.server.listening import listen
from fairdraw.watermark import detect, keygen

HELLO = [{"role": "user", "content": "你好, hello"}]


class Served:
    def __init__(self, port, engine, passes, go):
        self.port, self.engine, self.passes, self.go = port, engine, passes, go
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="x", max_retries=0
        )

    def chat(self, **options):
        return self.client.chat.completions.create(
            **{"model": "m", "messages": HELLO, "max_tokens": 20} | options
        )

    def send(self, body, path="/v1/chat/completions", method="POST", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, body, {"Content-Type": "application/json"} | headers)
        return connection

    def status(self, *arguments, **headers):
        response = self.send(*arguments, **headers).getresponse()
        body = json.load(response)
        assert response.status == 200 or body["error"].keys() == {
            "message",
            "type",
            "param",
            "code",
        }
        return response.status

    def await_load(self, load):
        deadline = time.monotonic() + 30
        while self.engine.load != load:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture(scope="module")
def model(llama):
    """It never ends a text by itself."""
    return replace(load_model(llama, draft="lookup"), end_tokens=frozenset())


@pytest.fixture(scope="module")
def key(llama):
    return keygen(llama).renewed(bytes(32))


@contextmanager
def serving(model, places=(8, 64), **options):
    network, passes, go = copy(model.network), [], threading.Event()

    def run_pass(parts):
        go.wait()
        passes.append(len(parts))
        return model.network._run_pass(parts)

    network._run_pass = run_pass
    go.set()
    with (
        listen("127.0.0.1", 0) as listener,
        Engine(replace(model, network=network), *places) as engine,
    ):
        config = uvicorn.Config(create_app(engine, names=["m"], **options), log_level="warning")
        server = uvicorn.Server(config)
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield Served(listener.getsockname()[1], engine, passes, go)
        finally:
            go.set()
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def served(model):
    with serving(model) as running:
        yield running


def test_a_reply_is_what_the_library_generates_whole_or_streamed(served, model):
    wanted = generate(model, HELLO, max_tokens=20, seed=5, top_p=0.9, draft_length=3)
    whole = served.chat(seed=5, top_p=0.9)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        wanted.text,
        "length",
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (wanted.prompt_tokens, 20)
    *chunks, last = served.chat(
        seed=5, top_p=0.9, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == wanted.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [
        "length"
    ]
    assert (chunks[0].choices[0].delta.role, last.choices) == ("assistant", [])
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == wanted.prompt_tokens - 1
    assert [card.id for card in served.client.models.list()] == ["m", model.name]


def test_completions_take_several_prompts_choices_and_stop_strings(served, model):
    create, greedy = (
        served.client.completions.create,
        generate(model, "the fox", raw=True, temperature=0, max_tokens=16).text,
    )
    many = create(model="m", prompt=["the fox", "a dog"], n=2, temperature=0, echo=True)
    assert [choice.text[:5] for choice in many.choices] == ["the f"] * 2 + ["a dog"] * 2
    assert (many.choices[1].text, many.usage.completion_tokens) == ("the fox" + greedy, 64)
    stop = greedy[4:6]
    chunks = list(create(model="m", prompt="the fox", temperature=0, stop=[stop], stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == greedy.partition(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert len({choice.message.content for choice in served.chat(n=3, seed=-1).choices}) == 3


@pytest.mark.parametrize(
    "option",
    [
        {"frequency_penalty": 0.5},
        {"logprobs": True},
        {"logit_bias": {"5": 1}},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"response_format": {"type": "json_object"}},
        {"temprature": 1},
        {"temperature": -1},
        {"top_p": "0.5"},
        {"max_tokens": 0},
        {"n": 1000},
        {"messages": []},
        {"messages": [{"role": "tool", "content": "4"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(served, option):
    with pytest.raises(openai.BadRequestError) as caught:
        served.chat(extra_body=option)
    assert caught.value.param in (*option, "image_url")


def test_what_asks_for_nothing_is_taken(served):
    neutral = {"frequency_penalty": 0, "logprobs": False, "tools": [], "user": "u", "stop": None}
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}]
    said = served.chat(seed=0, **neutral).choices[0].message
    assert said.content == served.chat(seed=0).choices[0].message.content
    assert (
        served.chat(messages=[*parts, *HELLO, said.model_dump(), *HELLO]).usage.completion_tokens
        == 20
    )


def test_bad_requests_get_errors_of_one_shape(served):
    good = {"model": "m", "messages": HELLO, "max_tokens": 1}
    assert served.status(good) == 200
    for body in (b"", b"{", b"[1]", b"\xff", b"[" * 100_000, b'{"model": "m", "\\ud800": 1}'):
        assert served.status(body) == 400
    assert served.status(good | {"messages": [{"role": "user", "content": "\ud800"}]}) == 400
    assert (
        served.status(good | {"model": "gpt-4o"}) == served.status(good, "/chat/completions") == 404
    )
    assert served.status({"text": "a"}, "/v1/detect") == 404
    assert served.status(None, method="GET") == 405
    assert served.status(good, **{"Content-Type": "text/plain"}) == 415
    assert served.status(good, Host="pages.example") == 403
    assert served.status(b"", **{"Content-Length": str(MAX_BODY_BYTES + 1)}) == 413
    assert served.status(iter([b" " * MAX_BODY_BYTES, b"{}"])) == 413
    with pytest.raises(openai.BadRequestError) as caught:
        served.chat(messages=[{"role": "user", "content": "1" * 600}])
    assert caught.value.code == "context_length_exceeded"


def test_clients_share_passes_and_each_gets_its_own_text(served):
    def answer(seed):
        return (
            served.chat(seed=seed, messages=[{"role": "user", "content": "ab" * seed}])
            .choices[0]
            .message.content
        )

    alone = [answer(seed) for seed in range(1, 13)]
    served.go.clear()
    with ThreadPoolExecutor(12) as pool:
        together = pool.map(answer, range(1, 13))
        served.await_load(12)
        served.go.set()
        assert list(together) == alone
    assert max(served.passes) == 8


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(model, stream):
    with serving(model, (1, 1)) as served:
        served.go.clear()
        body = {"model": "m", "messages": HELLO, "max_tokens": 400, "stream": stream}
        held = [served.send(body) for _ in range(2)]
        served.await_load(2)
        with pytest.raises(openai.RateLimitError) as caught:
            served.chat(stream=stream)
        assert caught.value.response.headers["Retry-After"] == "1"
        for connection in held:
            connection.close()
        served.await_load(0)
        served.go.set()
        assert served.chat(max_tokens=2).usage.completion_tokens == 2
        assert len(served.passes) < 10


def test_replies_are_marked_or_say_that_they_are_not(model, key):
    with serving(model, key=key, detect_limit=2) as served:
        marked = served.chat(max_tokens=200, seed=0)
        assert marked.watermark == {"marked": True, "reason": None}
        for options, cause in (({"temperature": 0}, "no choice"), ({"max_tokens": 3}, "too short")):
            for reply in (served.chat(**options), [*served.chat(stream=True, **options)][-1]):
                assert not reply.watermark["marked"]
                assert cause in reply.watermark["reason"]
        # A random model writes broken characters, which do not give their tokens back.
        wanted = generate(model, HELLO, max_tokens=200, seed=0, draft_length=3, key=key)
        text = marked.choices[0].message.content
        assert text == wanted.text
        assert text != generate(model, HELLO, max_tokens=200, seed=0, draft_length=3).text
        found = served.client.post("/detect", body={"text": text}, cast_to=object)
        assert found == {
            x: getattr(detect(text, key), x) for x in ("verdict", "p_value", "scored_tokens")
        }
        assert [served.status({"text": "a"}, "/v1/detect") for _ in range(2)] == [200, 429]
    with serving(model, key=key, only_marked=True) as served, pytest.raises(openai.BadRequestError):
        served.chat(temperature=0)


def test_the_rate_limit_looks_back_one_minute():
    limit = RateLimit(2, iter([0, 30, 59, 61, 62]).__next__)
    for wait in (None, None, "1", None, "28"):
        if wait is None:
            limit.take()
        else:
            with pytest.raises(Refusal) as caught:
                limit.take()
            assert caught.value.headers == {"Retry-After": wait}


def test_a_token_guards_every_path(model):
    with serving(model, token="sesame") as served:
        for path in ("/v1/models", "/v1/detect", "/elsewhere"):
            assert served.status(None, path, "GET", Authorization="Bearer sésame") == 401
        with pytest.raises(openai.AuthenticationError):
            served.chat()
        assert served.client.with_options(api_key="sesame").models.retrieve("m").id == "m"


def test_what_can_be_refused_is_refused_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for message, options in {
            "FAIRDRAW_TOKEN": {"host": "0.0.0.0"},
            "not empty": {"token": ""},
            "needs a --key": {"only_marked": True},
            "Cannot listen": {"port": taken.getsockname()[1]},
        }.items():
            with pytest.raises(UserError, match=message):
                serve("no/such-model", **options)


def test_the_command_serves(running, llama, key, tmp_path):
    key.save(tmp_path / "key")
    with running("serve", llama, "--draft", "none", "--key", tmp_path / "key") as url:
        client = openai.OpenAI(base_url=url, api_key="none")
        reply = client.completions.create(model=llama.name, prompt="the fox", seed=0)
    wanted = generate(
        load_model(llama, draft="none"), "the fox", raw=True, max_tokens=16, seed=0, key=key
    )
    assert reply.choices[0].text == wanted.text
