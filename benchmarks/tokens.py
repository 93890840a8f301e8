"""Models of tokens on Shakespeare, CMUdict and Fashion-MNIST, beside a left-to-right model."""

import argparse
from pathlib import Path

import numpy as np
from judges import train_judge
from left_to_right import exact_bits, train_beside
from verdicts import verdict

from fairdraw.diffusion import Corpus, evaluate, load_model, sample, train
from fairdraw.files.datasets import read_dataset
from fairdraw.files.sequences import read_pairs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="for runs and samples; finished runs are kept")
parser.add_argument("--text", type=Path, help="Tiny Shakespeare; its last tenth is held out")
parser.add_argument("--pairs", type=Path, nargs=2, help="CMUdict's training and test tables")
parser.add_argument("--images", type=Path, help="the folder with Fashion-MNIST's IDX files")
parser.add_argument("--minutes", type=float, default=8, help="for each run")
args = parser.parse_args()


def trained(data, name, method):
    if not (run := args.out / name).exists():
        print(name, train(data, run, method=method, minutes=args.minutes), flush=True)
    model = load_model(run)
    print(name, model.network.config, flush=True)
    return model


def measured(name, model, data, **options):
    found = evaluate(model, data, **options).measures
    print(name, *(f"{x.measure} {x.estimate:.3f} ± {x.se:.3f}" for x in found.values()), sep="; ")
    return {key: x.estimate for key, x in found.items()}


def longest_copy(texts, corpus):
    best = 0
    for text in texts:
        for start in range(len(text)):
            while start + best < len(text) and text[start : start + best + 1] in corpus:
                best += 1
    return best


def on_text():
    whole = args.text.read_text()
    cut = len(whole) * 9 // 10
    known, held_out = Corpus(whole[:cut]), Corpus(whole[cut:])
    models = {x: trained(known, f"text-{x}", x) for x in ("masked", "embedding")}
    bits = measured("masked", models["masked"], held_out, measures=["bound"])["bits_per_character"]
    verdict("absorbing diffusion: 3.0 bits per character or less", f"{bits:.2f}", bits <= 3)
    peer, snapshots = train_beside(models["masked"], known, 60 * args.minutes)
    costs = {}
    for stage, weights in snapshots.items():
        peer.network.load_state_dict(weights)
        costs[stage] = exact_bits(peer, held_out)
    print("left to right, bits per character by tenth:", np.round([*costs.values()], 2))
    peer.network.load_state_dict(snapshots[min(costs, key=costs.get)])
    measured(
        "masked, at random",
        models["masked"],
        held_out,
        measures=["quality"],
        training=known,
        count=64,
        sampler="random",
    )
    for name, model in (models | {"left to right": peer}).items():
        drawing = {"count": 64, "sampler": "leftmost" if model is peer else "auto", "seed": 0}
        found = measured(name, model, held_out, measures=["quality"], training=known, **drawing)
        drawn = sample(model, **drawing)
        (args.out / f"{name}.txt").write_text("\n-----\n".join(drawn.texts))
        copied = longest_copy(drawn.texts, known.text)
        words, variety = (
            found["known_words"],
            found["distinct_words"] / found["distinct_words_of_real"],
        )
        figures = f"{words:.1%}, {variety:.2f} of the corpus's variety, longest copy {copied}"
        print(f"{name}: {drawn.seconds / 64:.2f} s a sample")
        verdict(
            f"{name}: 70% known words, half the variety, no copy of 50",
            figures,
            words >= 0.7 and variety >= 0.5 and copied < 50,
        )


def on_pairs():
    known, held_out = map(read_pairs, args.pairs)
    model, size = trained(known, "mask-predict", "mask-predict"), len(held_out.sources)
    right = {
        steps: measured(f"{steps} passes", model, held_out, steps=steps, count=size)["exact_match"]
        for steps in (1, 4, 10)
    }
    verdict("Mask-Predict: 55% right", f"{right[10]:.1%}", right[10] >= 0.55)
    once, often = (
        np.equal(sample(model, prompts=held_out.sources, steps=x).texts, held_out.targets)
        for x in (1, 4)
    )
    gain, se = np.mean(gains := often * 1 - once), np.std(gains) / size**0.5
    verdict("4 passes are clearly better than 1", f"by {gain:.1%} ± {se:.1%}", gain > 3 * se)
    share = measured("DiffuSeq", trained(known, "diffuseq", "embedding"), held_out, count=size)
    verdict("DiffuSeq: 40% right", f"{share['exact_match']:.1%}", share["exact_match"] >= 0.4)
    peer, _ = train_beside(model, known, 60 * args.minutes)
    measured("left to right", peer, held_out, sampler="leftmost", steps=100, count=size)


def on_images():
    known, held_out = (
        read_dataset(args.images),
        read_dataset(args.images / "t10k-images-idx3-ubyte.gz"),
    )
    model = trained(known, "maskgit", "maskgit")
    measured("maskgit", model, held_out, measures=["bound"], count=500)
    # It shares the tokenizer, which took a quarter of the time.
    peer, _ = train_beside(model, known, 45 * args.minutes)
    judge = train_judge(known.values(np.s_[:30_000]), known.labels[:30_000])
    every, kid, seconds, agreed = model.images.length, {}, {}, {}
    ways = {
        "8 passes": (model, {"steps": 8}),
        "a token a pass": (model, {"steps": every}),
        "a token a pass, at random": (model, {"steps": every, "sampler": "random"}),
        "left to right": (peer, {"steps": every, "sampler": "leftmost"}),
    }
    for name, (own, options) in ways.items():
        kid[name] = measured(name, own, held_out, measures=["quality"], count=500, **options)["kid"]
        drawn = sample(own, count=300, seed=1, **options)
        seconds[name] = drawn.seconds
        agreed[name] = np.mean(judge(drawn.samples.values) == np.array(drawn.samples.classes, int))
        print(
            f"{name}: {drawn.seconds / 0.3:.1f} ms a sample, class {agreed[name]:.1%}", flush=True
        )
    sample(model, args.out / "maskgit.png", count=100, seed=0, force=True)
    ratio = kid["8 passes"] / min(kid["a token a pass"], kid["a token a pass, at random"])
    verdict("8 passes are within 20% of a token a pass", f"{ratio:.2f} times its KID", ratio <= 1.2)
    speed = seconds["a token a pass"] / seconds["8 passes"]
    verdict("at 4 times the speed", f"{speed:.1f}", speed >= 4)
    verdict(
        "the classifier agrees with 75%", f"{agreed['8 passes']:.1%}", agreed["8 passes"] >= 0.75
    )


for path, run_on in ((args.text, on_text), (args.pairs, on_pairs), (args.images, on_images)):
    if path:
        run_on()
