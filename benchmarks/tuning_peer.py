"""One run of trl, in a process of its own. It prints its seconds, and can save its adapter."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer


def make_trainer(name, rows, folder, dtype, attention, compiled, options):
    """Rows become conversations, which get the chat template as fairdraw's strings do."""
    rows = Dataset.from_list(
        [
            {
                key: [{"role": "user" if key == "prompt" else "assistant", "content": text}]
                for key, text in row.items()
            }
            for row in rows
        ]
    )
    torch.manual_seed(0)
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation=attention),
        LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    for layer in model.base_model.model.model.layers if compiled else ():
        layer.compile(dynamic=True)
    is_dpo = "chosen" in rows.features
    config, trainer = (DPOConfig, DPOTrainer) if is_dpo else (SFTConfig, SFTTrainer)
    # transformers has renamed it.
    recomputing = "activation" if hasattr(config, "activation_checkpointing") else "gradient"
    usual = {
        "use_cpu": True,
        "bf16": dtype == "bfloat16",
        f"{recomputing}_checkpointing": False,
        "gradient_accumulation_steps": 8 // options["per_device_train_batch_size"],
        "num_train_epochs": 1,
        "max_length": 4096,
        "save_strategy": "no",
        "report_to": "none",
    }
    settings, tokenizer = (
        config(str(folder), **usual | options),
        AutoTokenizer.from_pretrained(name),
    )
    return trainer(model, args=settings, train_dataset=rows, processing_class=tokenizer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("table", type=Path, help="JSON Lines, of strings")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--attention", default="sdpa")
    parser.add_argument("--at-once", type=int, default=1, help="of the 8 examples of a step")
    parser.add_argument("--compile", action="store_true", help="and time a second epoch")
    parser.add_argument("--options", type=json.loads, default={}, help="of the trainer")
    parser.add_argument("--out")
    args = parser.parse_args()

    rows = map(json.loads, args.table.read_text("utf-8").splitlines())
    options = {"per_device_train_batch_size": args.at_once} | args.options
    with tempfile.TemporaryDirectory() as folder:
        job = make_trainer(
            args.model, rows, folder, args.dtype, args.attention, args.compile, options
        )
        for _ in range(1 + args.compile):
            started = time.perf_counter()
            job.train()
            seconds = time.perf_counter() - started
    if args.out:
        job.model.save_pretrained(args.out)
    print(json.dumps({"seconds": seconds}))
