"""fairdraw, transformers and llama.cpp behind one call: prompt and token limit → `Timing`."""

import json
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig
from transformers.generation import BaseStreamer

from fairdraw.language import generate

TEMPERATURE = 0.8


class Timing(NamedTuple):
    tokens: int
    seconds: float
    prompt_tokens: int
    prompt_seconds: float
    passes: int = 0
    drafted: int = 0
    accepted: int = 0


def hub_name(size):
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained(hub_name("135M"), padding_side="left")


def encode(prompts):
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return tokenizer().apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )


def ours(model, **options):
    def run(prompt, limit, seed):
        got = generate(
            model, prompt, temperature=TEMPERATURE, max_tokens=limit, seed=seed, **options
        )
        decoding = len(got.token_ids), got.seconds - got.prompt_seconds
        counts = got.target_passes, got.drafted, got.accepted
        return Timing(*decoding, got.prompt_tokens, got.prompt_seconds, *counts)

    return run


@cache
def stock_model(size, dtype):
    return AutoModelForCausalLM.from_pretrained(hub_name(size), dtype=dtype)


def stock_generate(model, inputs, limit, seed, **options):
    torch.manual_seed(seed)
    sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0}
    return model.generate(**inputs, max_new_tokens=limit, **sampling, **options)


class _Clock(BaseStreamer):
    def __init__(self):
        self.marks = []

    def put(self, tokens):
        self.marks.append((time.perf_counter(), tokens.numel()))

    def end(self):
        pass


def stock(dtype, assistant=False, compiled=False, **options):
    """The first round is counted as reading the prompt."""
    if compiled:
        options |= {
            "cache_implementation": "static",
            "compile_config": CompileConfig(mode="default"),
        }
        options["compile_config"]._compile_all_devices = True

    def run(prompt, limit, seed):
        more = {"assistant_model": stock_model("135M", dtype)} if assistant else {}
        model, clock = stock_model("1.7B", dtype), _Clock()
        stock_generate(model, encode([prompt]), limit, seed, streamer=clock, **options, **more)
        times, counts = zip(*clock.marks, strict=True)
        return Timing(sum(counts[2:]), times[-1] - times[1], counts[0], times[1] - times[0])

    return run


@contextmanager
def llama_cpp(programs, gguf, *flags):
    """A llama-server of our own on loopback. Its timings leave out the HTTP round trip."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    threads = torch.get_num_threads()
    command = [programs / "llama-server", "-m", gguf, "--port", port, "-t", threads, "-c", 2048]
    command += ["-np", 1, "--cache-ram", 0, "--offline", *flags]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, body=None):
        with opener.open(
            f"http://127.0.0.1:{port}/{path}", body and json.dumps(body).encode()
        ) as reply:
            return json.load(reply)

    def run(prompt, limit, seed):
        body = {"prompt": encode([prompt]).input_ids[0].tolist(), "n_predict": limit, "seed": seed}
        body |= {"temperature": TEMPERATURE, "samplers": ["temperature"], "cache_prompt": False}
        spent = ask("completion", body)["timings"]
        # Its first token comes from the prompt's pass.
        decoding = spent["predicted_n"] - 1, spent["predicted_ms"] / 1000
        drafts = spent.get("draft_n", 0), spent.get("draft_n_accepted", 0)
        return Timing(*decoding, spent["prompt_n"], spent["prompt_ms"] / 1000, 0, *drafts)

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command)], **quiet) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    ask("health")
                    break
                time.sleep(0.1)
            yield run
        finally:
            server.terminate()


def llama_bench(programs, gguf, context, tokens):
    """Plain tokens a second with no sampling at all, with flash attention or not, as is faster."""
    command = [programs / "llama-bench", "-m", gguf, "-t", torch.get_num_threads(), "-p", 0]
    command += ["-d", context, "-n", tokens, "-r", 1, "-fa", "off,on", "-o", "json"]
    printed = subprocess.check_output([*map(str, command)], stderr=subprocess.DEVNULL)
    return max(each["avg_ts"] for each in json.loads(printed))
