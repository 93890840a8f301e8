"""Real checkpoints' next-token laws and greedy texts, against transformers in float32."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM
from verdicts import verdict

from fairdraw.language import generate, load_model
from fairdraw.language.interface import Extension

SCORED = 256
PROMPTS = ["Why is the sky blue?", "Write a Python function that reverses a linked list."]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="a long text file")
parser.add_argument("model")
parser.add_argument(
    "--context", type=int, default=1024, help=f"its last {SCORED} laws are compared"
)
args = parser.parse_args()

model = load_model(args.model, device="cpu")
stock = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).requires_grad_(False)
tokens = model.tokenizer.encode(args.text.read_text(encoding="utf-8")[: 10 * args.context])
tokens = tokens[: args.context]
wanted = stock(torch.tensor([tokens]), logits_to_keep=SCORED).logits[0].double().softmax(-1)


def distances(network):
    (logits,) = network.extend([Extension(network.open(len(tokens)), tokens, SCORED)])
    return (torch.tensor(logits).double().softmax(-1) - wanted).abs().sum(-1) / 2


worst = distances(model.network).max()
verdict(
    f"total variation within 1e-3 at {len(tokens)} tokens", f"{worst:.1e} at most", worst <= 1e-3
)
same = 0
for prompt in PROMPTS:
    chat = [{"role": "user", "content": prompt}]
    ids = (
        model.tokenizer.encode_chat(chat)
        if model.tokenizer.template
        else model.tokenizer.encode(prompt)
    )
    theirs = stock.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=64)[0, len(ids) :]
    same += generate(model, prompt, temperature=0, max_tokens=64).token_ids == theirs.tolist()
verdict(
    f"the same greedy text, drafting by {model.draft}",
    f"{same} of {len(PROMPTS)}",
    same == len(PROMPTS),
)
if stock.config.model_type == "llama":
    rounded = distances(load_model(args.model, draft="none", weights="int8", device="cpu").network)
    print(f"int8: total variation {rounded.mean():.3f} on average, {rounded.max():.3f} at most")
