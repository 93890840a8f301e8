"""The server: one stream beside the Python API, 8 clients beside one, and a mixed load."""

import argparse
import http.client
import json
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import openai
from processes import FAIRDRAW
from verdicts import verdict

from fairdraw.language import generate, load_model

TOPICS = ["tides", "bread", "volcanoes", "chess", "bees", "glass", "trains", "sleep"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--draft", default="lookup")
parser.add_argument("--streams", type=int, default=8, help="to time beside Python")
parser.add_argument("--tokens", type=int, default=96)
parser.add_argument("--requests", type=int, default=500, help="of the mixed load; 0 skips it")
args = parser.parse_args()


def messages(text):
    return [{"role": "user", "content": text}]


def essay(topic):
    return messages(f"{topic.title()}: write a long essay on this subject.")


def streamed(asked, tokens=args.tokens, **options):
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(
        model=args.model, messages=asked, max_tokens=tokens, temperature=0.8, **usage, **options
    )
    return "".join(chunk.choices[0].delta.content for chunk in chunks), last.usage


def timed(work, *arguments, **options):
    started = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - started


def megabytes():
    return int(Path(f"/proc/{server.pid}/statm").read_text().split()[1]) * 4096 / 1e6


def compare_speeds():
    model, ours, theirs = load_model(args.model, draft=args.draft), 0, 0
    generate(model, "Hello", max_tokens=2)
    for seed, topic in enumerate(TOPICS[: args.streams]):
        options = {"max_tokens": args.tokens, "temperature": 0.8, "draft_length": 3, "seed": seed}
        wanted, seconds = timed(generate, model, essay(topic), **options)
        (text, usage), served = timed(streamed, essay(topic), seed=seed)
        assert text == wanted.text
        # The server has read the system message before, which is no credit to its stream.
        saved = (
            wanted.prompt_seconds * usage.prompt_tokens_details.cached_tokens / usage.prompt_tokens
        )
        ours, theirs = ours + served, theirs + seconds - saved
    verdict("one stream is within 5% of Python", f"{theirs / ours:.3f}", theirs / ours >= 0.95)
    rates = {}
    for clients, topics in (
        (1, [f"all about {topic}" for topic in TOPICS[:4]]),
        (8, [f"more on {topic}" for topic in TOPICS]),
    ):
        with ThreadPoolExecutor(clients) as pool:
            replies, seconds = timed(list, pool.map(streamed, map(essay, topics)))
        rates[clients] = sum(usage.completion_tokens for _, usage in replies) / seconds
    figures = f"{rates[8]:.1f} against {rates[1]:.1f} a second, {rates[8] / rates[1]:.2f} times"
    verdict("8 clients get twice the tokens", figures, rates[8] >= 2 * rates[1])
    talk = messages(
        "Summarise this. " + " ".join(f"Item {n} is {TOPICS[n % 8]}." for n in range(80))
    )
    (text, usage), first = timed(streamed, talk, 1)
    _, second = timed(
        streamed, [*talk, {"role": "assistant", "content": text}, *messages("Why?")], 1
    )
    print(
        f"First token after {usage.prompt_tokens} tokens: {first:.2f} s; in the next turn "
        f"{second:.2f} s"
    )


def mixed_request(number):
    """Whether it got what it should."""
    rng = random.Random(number)
    kind, seed = rng.choice(["good", "good", "bad", "leaves"]), rng.randrange(len(TOPICS))
    if kind == "good":
        return streamed(essay(TOPICS[seed]), 12, seed=seed)[0] == expected[seed]
    body = {"model": args.model, "messages": messages(f"{number} " * rng.randrange(1, 20))}
    faults = [
        "{",
        json.dumps(body | {"top_p": 7}),
        json.dumps(body | {"logprobs": True}),
        " " * 5_000_000,
    ]
    sent = (
        rng.choice(faults) if kind == "bad" else json.dumps(body | {"stream": rng.random() < 0.5})
    )
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request("POST", "/v1/chat/completions", sent, {"Content-Type": "application/json"})
    if kind == "leaves":
        time.sleep(rng.random() / 2)
    right = kind == "leaves" or connection.getresponse().status in (400, 413)
    connection.close()
    return right


command = [FAIRDRAW, "serve", args.model, "--draft", args.draft, "--port", "0", "--json"]
with subprocess.Popen([*command, "--cache-tokens", "1024"], stdout=subprocess.PIPE) as server:
    try:
        line, seconds = timed(server.stdout.readline)
        print(f"Ready after {seconds:.1f} s, in {megabytes():.0f} MB")
        client = openai.OpenAI(
            base_url=(url := json.loads(line)["url"]), api_key="-", max_retries=0
        )
        streamed(messages("Hello"), 2)
        compare_speeds()
        if args.requests:
            expected = [streamed(essay(x), 12, seed=seed)[0] for seed, x in enumerate(TOPICS)]
            rights, sizes, part = [], [], args.requests // 5
            with ThreadPoolExecutor(8) as pool:
                for start in range(0, 5 * part, part):
                    rights += pool.map(mixed_request, range(start, start + part))
                    time.sleep(1)
                    sizes.append(round(megabytes()))
            verdict(
                "no request suffers for another", f"{sum(rights)} of {len(rights)}", all(rights)
            )
            verdict("memory does not grow", f"{sizes} MB", sizes[-1] <= 1.02 * max(sizes[:2]))
    finally:
        server.terminate()
