"""One run of trl, in a process of its own. It prints its seconds, and can save its adapter."""

import argparse
import json
import tempfile
import time

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("table", help="JSON Lines, of strings")
parser.add_argument("--dtype", default="float32")
parser.add_argument("--attention", default="sdpa")
parser.add_argument("--at-once", type=int, default=1, help="of the 8 examples of a step")
parser.add_argument("--compile", action="store_true", help="and time a second epoch")
parser.add_argument("--options", type=json.loads, default={}, help="of the trainer")
parser.add_argument("--out")
args = parser.parse_args()

# As conversations, which get the chat template as fairdraw's strings do.
rows = Dataset.from_json(args.table, keep_in_memory=True).map(
    lambda row: {
        name: [{"role": "user" if name == "prompt" else "assistant", "content": text}]
        for name, text in row.items()
    }
)
torch.manual_seed(0)
model = get_peft_model(
    AutoModelForCausalLM.from_pretrained(
        args.model, dtype=args.dtype, attn_implementation=args.attention
    ),
    LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
)
if args.compile:
    for layer in model.base_model.model.model.layers:
        layer.compile(dynamic=True)
config, trainer = (DPOConfig, DPOTrainer) if "chosen" in rows.features else (SFTConfig, SFTTrainer)
with tempfile.TemporaryDirectory() as folder:
    options = {
        "use_cpu": True,
        "bf16": args.dtype == "bfloat16",
        "activation_checkpointing": False,
        "per_device_train_batch_size": args.at_once,
        "gradient_accumulation_steps": 8 // args.at_once,
        "num_train_epochs": 1,
        "max_length": 4096,
        "save_strategy": "no",
        "report_to": "none",
    }
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    job = trainer(
        model, args=config(folder, **options | args.options), train_dataset=rows,
        processing_class=tokenizer,
    )  # fmt: skip
    for _ in range(1 + args.compile):
        started = time.perf_counter()
        job.train()
        seconds = time.perf_counter() - started
if args.out:
    model.save_pretrained(args.out)
print(json.dumps({"seconds": seconds}))
