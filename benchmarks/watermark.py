"""The watermark's power, false positives, variety and speed, through decoded text."""

import argparse
import json
import re
import statistics
import time
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path

import numpy as np
import torch
from text_peers import hub_name, ours
from transformers import SynthIDTextWatermarkingConfig
from verdicts import verdict

from fairdraw.language import Predictor, generate_many, load_model
from fairdraw.language.drafting import Drafts
from fairdraw.watermark import detect_many, key_from_transformers, keygen
from fairdraw.watermark.evidence import score_tokens
from fairdraw.watermark.ratio import RatioTest
from fairdraw.watermark.tails import upper_tail
from fairdraw.watermark.weighted import weighted_test, z_score

PARTS = ("power", "null", "variety", "marking", "scoring")
SAMPLING = {"temperature": 0.7, "top_p": 0.95}
LENGTHS = (8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
TOPICS = {
    "en": "rain, a market, old friends, the sea, a train, winter, a library, bread, a city, music",
    "zh": "春天, 故乡, 朋友, 大海, 火车, 冬天, 图书馆, 美食, 城市, 音乐",
}
FORMS = {
    "en": ["Write a long story about {}.", "Write an essay on {}.", "Write a blog post on {}.",
           "Explain in detail what people like about {}.", "Write a letter about {}."],
    "zh": ["请用中文写一个关于{}的长故事。", "请用中文写一篇关于{}的文章。", "请用中文详细介绍{}。",
           "请用中文说说人们为什么喜欢{}。", "请用中文写一封关于{}的信。"],
}  # fmt: skip
QUESTIONS = [
    "Why is the sky blue?",
    "How do vaccines work?",
    "What is inflation?",
    "Who was Euler?",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("human", type=Path, help="has human-en.jsonl and human-zh.jsonl")
parser.add_argument("--size", default="360M", help="of SmolLM2")
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--layers", type=int)
parser.add_argument("--context-width", type=int)
parser.add_argument("--languages", nargs="+", choices=TOPICS, default=TOPICS, help="for power")
parser.add_argument("--rounds", type=int, default=2, help="of 50 texts each, for power")
parser.add_argument("--kinds", nargs="+", default=["essays", "questions"], help="for variety")
args = parser.parse_args()

model = load_model(hub_name(args.size), draft="none", device="cpu")
reader, rng = Predictor(model, **SAMPLING), np.random.default_rng(0)
first_key = keygen(model.name, layers=args.layers, context_width=args.context_width)
LAYERS, WIDTH = first_key.scores.layers, first_key.scores.width
HUMAN = {
    language: [
        json.loads(line)["text"]
        for line in (args.human / f"human-{language}.jsonl").read_text("utf-8").splitlines()
    ]
    for language in TOPICS
}


def new_key(like=first_key):
    return like.renewed(rng.bytes(32))


def write(prompts, tokens, key=None, source=model, **options):
    results = generate_many(
        source, prompts, batch_size=12, max_tokens=tokens, key=key, seed=int(rng.integers(2**31)),
        **SAMPLING | options,
    )  # fmt: skip
    return sorted(results, key=lambda result: result.row)


def prompts_in(language):
    return [
        [form.format(topic) for topic in TOPICS[language].split(", ")] for form in FORMS[language]
    ]


def retokenised(text):
    return first_key.vocabulary.encode_plain([text])[0].tolist()


def mean_p(scored):
    return upper_tail([1], [scored.coins], scored.ones)


def laws_of(prompt, tokens):
    context = reader.encode_prompt(prompt)
    return context, [law.astype(np.float32) for law in reader.laws(context, tokens)]


def edited(text, share, language):
    """Words, or Chinese characters, are replaced by others from the same text."""
    pieces = re.findall(r"\s*\S+" if language == "en" else r"\s*(?:[A-Za-z]+|\S)", text)
    return "".join(rng.choice(pieces) if rng.random() < share else piece for piece in pieces)


def detections(key, prompt, text, lengths):
    """Tests × lengths: whether the text's first tokens, or all it has, are flagged at 1%."""
    tokens, found = retokenised(text)[: max(lengths)], []
    context, laws = laws_of(prompt, tokens)
    for length in lengths:
        (scored,) = score_tokens(key.scores, [tokens[:length]])
        aware = RatioTest(context, tokens[:length], laws[:length], LAYERS, WIDTH).finding(
            key.scores
        )
        found.append([mean_p(scored), weighted_test(scored).p_value, aware.p_value])
    return np.transpose(found) <= 0.01


def tokens_for_90(rates):
    """Interpolated in log length; infinite if the longest texts fall short."""
    rates = np.maximum.accumulate(rates) + 1e-9 * np.arange(len(rates))
    return np.exp(np.interp(0.9, rates, np.log(LENGTHS), right=np.inf))


def power():
    names = ("mean score", "text-only", "model-aware")
    for language in args.languages:
        texts = []
        for prompts in prompts_in(language) * args.rounds:
            texts += [
                (key, each) for key in [new_key()] for each in write(prompts, LENGTHS[-1], key)
            ]
        lengths = [len(each.token_ids) for _, each in texts]
        print(f"{language}: {len(texts)} texts of {np.mean(lengths):.0f} tokens on average")
        rates = np.mean([detections(key, x.prompt, x.text, LENGTHS) for key, x in texts], 0)
        print(f"{'tokens':12}", *(f"{length:5}" for length in LENGTHS))
        for name, row in zip(names, rates, strict=True):
            print(f"{name:12}", *(f"{rate:5.2f}" for rate in row))
        mean, text_only, aware = map(tokens_for_90, rates)
        least = min(mean, LENGTHS[-1])
        verdict(
            "model-aware within a quarter of the mean's tokens",
            f"{aware:.0f} against {mean:.0f}",
            aware <= least / 4,
        )
        verdict(
            "text-only in fewer tokens", f"{text_only:.0f} against {mean:.0f}", text_only < mean
        )
        for share in (0.1, 0.3):
            found = [
                detections(key, x.prompt, edited(x.text, share, language), [128])
                for key, x in texts[::2]
            ]
            print(
                f"{share:.0%} edited, 128 tokens:",
                dict(zip(names, np.mean(found, 0)[:, 0].round(2).tolist(), strict=True)),
                flush=True,
            )


def report_null(name, p_values):
    """`p_values` is keys × texts. Texts under one key are not independent, and keys are."""
    for level in (1e-2, 1e-3):
        rates = (np.array(p_values) <= level).mean(1)
        error = rates.std(ddof=1) / len(rates) ** 0.5
        binomial = (level * (1 - level) / len(p_values[0])) ** 0.5
        spread = f"spread between keys {rates.std():.4f} ({binomial:.4f} if independent)"
        verdict(
            f"{name} at {level}",
            f"{rates.mean():.5f} ± {error:.5f}; {spread}",
            rates.mean() <= level + 3 * error,
        )


def null():
    unmarked = [
        x.text
        for language in TOPICS
        for prompts in prompts_in(language)[:3]
        for x in write(prompts, 128)
    ]
    for source, texts in [
        ("human en", HUMAN["en"]),
        ("human zh", HUMAN["zh"]),
        ("model", unmarked),
    ]:
        tokens = first_key.vocabulary.encode_plain(texts)
        keys = [new_key() for _ in range(24_000 // len(texts))]
        scored = [score_tokens(key.scores, tokens) for key in keys]
        report_null(f"{source}, mean score", [[mean_p(each) for each in own] for own in scored])
        report_null(
            f"{source}, text-only",
            [[weighted_test(each).p_value for each in own] for own in scored],
        )
        starts = [each[:48].tolist() for each in tokens[:: len(tokens) // 60]]
        tests = [
            RatioTest(context, each, laws, LAYERS, WIDTH)
            for each in starts
            for context, laws in [laws_of(None, each)]
        ]
        keys = [new_key() for _ in range(300)]
        report_null(
            f"{source}, model-aware",
            [[t.finding(key.scores).p_value for t in tests] for key in keys],
        )
    for language, texts in HUMAN.items():
        configs = (
            SynthIDTextWatermarkingConfig(5, rng.integers(2**16, size=30).tolist())
            for _ in range(8)
        )
        keys = [key_from_transformers(model.name, config) for config in configs]
        report_null(
            f"human {language}, imported keys",
            [[each.p_value for each in detect_many(texts, key)] for key in keys],
        )


def variety():
    """Twelve answers to each of four prompts, under one key per prompt."""

    def shared(a, b):
        first, second = ({tuple(x[i : i + 4]) for i in range(len(x) - 3)} for x in (a, b))
        return len(first & second) / max(1, min(len(first), len(second)))

    essays = [group[index] for index, group in enumerate(prompts_in("en")[:4])]
    for kind, layers in product(args.kinds, (0, 4, 10, 15, 30)):
        like, overlaps, distinct, z = keygen(model.name, layers=layers or 1), [], [], []
        for prompt in essays if kind == "essays" else QUESTIONS:
            key = new_key(like)
            answers = [x.token_ids for x in write([prompt] * 12, 64, key if layers else None)]
            overlaps.append(np.mean([shared(*pair) for pair in combinations(answers, 2)]))
            distinct.append(len(set(map(tuple, answers))))
            z += map(z_score, score_tokens(key.scores, answers))
        print(
            f"{kind}, {layers:2} layers: {np.mean(distinct):.1f} distinct of 12; "
            f"{np.mean(overlaps):.0%} ± {np.std(overlaps, ddof=1) / 2:.0%} of 4-grams shared; "
            f"text-only z {np.mean(z):.1f}", flush=True,
        )  # fmt: skip


def marking():
    def cost(source, tokens, rounds, **options):
        """The median ratio of neighbouring runs, as the machine's speed drifts."""
        source, key = replace(source, end_tokens=frozenset()), new_key()
        ours(source, key=key)("Hello", 8, 0)
        runs = [
            [
                ours(source, key=each, **options)(FORMS["en"][0].format(n), tokens, n)
                for each in (key, None)
            ]
            for n in range(rounds)
        ]
        return runs, 1 - statistics.median(plain.seconds / marked.seconds for marked, plain in runs)

    for size, rounds in (("135M", 31), ("360M", 15), ("1.7B", 7)):
        large = load_model(
            hub_name(size), draft=hub_name("135M") if size == "1.7B" else "none", device="cpu"
        )
        for top_k in (0, 40):
            _, lost = cost(replace(large, drafts=Drafts()), 20, rounds, top_k=top_k)
            verdict(f"marking at {size}, top-k {top_k}, costs under 5%", f"{lost:.1%}", lost < 0.05)
    runs, _ = cost(large, 128, 20)
    (marked, marked_passes), (plain, plain_passes) = (
        np.sum([(t.seconds, t.passes) for t in side], 0) for side in zip(*runs, strict=True)
    )
    passes = f"{marked_passes:.0f} target passes against {plain_passes:.0f}"
    verdict(
        "marking with a draft costs under 10%",
        f"{1 - plain / marked:.1%}; {passes}",
        plain / marked > 0.9,
    )

    drafted, key = load_model(model.name, draft=hub_name("135M"), device="cpu"), new_key()
    prompts = [prompt for group in prompts_in("en") for prompt in group]
    z = [
        [
            z_score(each)
            for each in score_tokens(
                key.scores,
                [retokenised(x.text) for x in write(prompts, 64, key, drafted, draft_length=n)],
            )
        ]
        for n in (2, 0)
    ]
    gap, error = np.mean(z[0]) - np.mean(z[1]), np.hypot(*np.std(z, 1)) / len(prompts) ** 0.5
    verdict(
        "the same z with a draft",
        f"{np.mean(z[0]):.2f} against {np.mean(z[1]):.2f} (± {error:.2f})",
        abs(gap) < 3 * error,
    )


def scoring():
    def rate(work, tokens):
        seconds = []
        for _ in range(5):
            started = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - started)
        return tokens / min(seconds)

    tokens = np.concatenate(first_key.vocabulary.encode_plain(HUMAN["en"]))[:65_536].reshape(
        -1, 256
    )
    theirs = SynthIDTextWatermarkingConfig(WIDTH + 1, list(range(LAYERS))).construct_processor(
        1, "cpu"
    )

    def stock(*steps):
        batches = [torch.tensor(tokens.astype(np.int64)).split(size) for size in (8, 64, 256)]
        return max(
            rate(lambda own=own: [step(x) for x in own for step in steps], tokens.size)
            for own in batches
        )

    mine = rate(lambda: score_tokens(first_key.scores, tokens), tokens.size)
    both = stock(theirs.compute_g_values, theirs.compute_context_repetition_mask)
    measured = f"{mine:,.0f} against {both:,.0f} tokens/s: {mine / both:.1f}x"
    verdict("scores and repeats at 10x transformers'", measured, mine >= 10 * both)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, WIDTH + 1, axis=1)

    def bare():
        for part in np.split(windows, 8):
            grams = part.reshape(-1, WIDTH + 1)
            first_key.scores.at(grams[:, :-1], grams[:, -1])

    mine, alone = rate(bare, tokens.size), stock(theirs.compute_g_values)
    measured = f"{mine:,.0f} against {alone:,.0f} tokens/s: {mine / alone:.1f}x"
    verdict("scores alone at 10x transformers'", measured, mine >= 10 * alone)
    whole = rate(
        lambda: list(detect_many(HUMAN["en"], first_key)),
        sum(len(retokenised(x)) for x in HUMAN["en"]),
    )
    print(f"from text to verdict: {whole:,.0f} tokens/s")


for part in args.parts:
    globals()[part]()
