"""Teach a model to reply warmly, mark what it writes, and measure how often it does.

Run as `python examples/replies.py [FOLDER]`. It downloads 1 GB of models. The complaints and the
preferences are made up from templates, and the labels come from a rule.
"""

import itertools
import random
import re
import sys
from pathlib import Path

import polars as pl

from fairdraw.language import generate_table, load_model, predict
from fairdraw.language.tuning import tune
from fairdraw.stats.tabular import estimate
from fairdraw.watermark import detect_many, keygen

MODEL, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GOODS = "kettle lamp backpack printer bicycle jacket blender chair tent watch radio umbrella"
FAULTS = ("arrived broken", "is the wrong colour", "came late", "smells odd", "lacks a part")
ASKS = ("What now?", "Can you help?", "I am not pleased.", "What will you do?")

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "replies")
folder.mkdir()
cases = list(itertools.product(GOODS.split(), FAULTS, ASKS))
random.Random(0).shuffle(cases)
complaints = [f"My {good} {fault}. {ask}" for good, fault, ask in cases]

print("1. Tuning by DPO, to prefer a warm reply")
pairs = [
    {
        "prompt": complaint,
        "chosen": f"Thank you for writing! I am happy to send you a new {good}.",
        "rejected": f"Unfortunately, it is not my problem that your {good} {fault}.",
    }
    for complaint, (good, fault, _) in zip(complaints[:40], cases, strict=False)
]
tuned = tune(MODEL, pairs, folder / "adapter", epochs=3)
print(f"   The loss went from {tuned.first_loss:.2f} to {tuned.last_loss:.2f}.")

print("2. Answering new complaints, with a draft and a watermark")
pl.DataFrame({"prompt": complaints[40:]}).write_csv(folder / "complaints.csv")
key, model = (
    keygen(MODEL, folder / "secret.key"),
    load_model(MODEL, adapter=tuned.adapter, draft=DRAFT),
)
made = generate_table(
    model, folder / "complaints.csv", folder / "replies.parquet", key=key, max_tokens=64, seed=0
)
print(f"   {made.rows} replies, at {made.tokens / made.seconds:.0f} tokens a second.")

print("3. Detecting the mark")
replies = pl.read_parquet(folder / "replies.parquet")["text"].to_list()
for name, own in (("its key", key), ("another key", keygen(MODEL))):
    found = sum(each.verdict == "marked" for each in detect_many(replies, own))
    print(f"   With {name}, {found} of {len(replies)} are found to be marked.")

print("4. Scoring every reply with a model of sentiment")
predict(JUDGE, folder / "replies.parquet", folder / "scored.parquet")

print("5. Estimating the rate of warm replies from 40 labels")
# In real use these few come from a careful reader. A rule can label all, which shows the truth.
truth = [bool(re.search("thank|happy|glad|great|love", reply, re.IGNORECASE)) for reply in replies]
chosen = random.Random(1).sample(range(len(replies)), 40)
labels = pl.Series([flag if row in chosen else None for row, flag in enumerate(truth)])
table = pl.read_parquet(folder / "scored.parquet").with_columns(label=labels)
(answer,) = estimate(table, target="rows", plot=folder / "rate.png")
print(answer.describe() + f"  The rule, on all replies, gives {sum(truth) / len(truth):.3f}.")
