import json
import math
import os
import signal
import subprocess
import sys
from itertools import permutations

import numpy as np
import pytest
import torch
from peft import PeftModel
from scipy.special import expit, softmax
from transformers import AutoModelForCausalLM, AutoTokenizer

from fairdraw.errors import UserError
from fairdraw.files.adapters import read_adapter
from fairdraw.files.tokenizer import Tokenizer
from fairdraw.language import generate_many, load_model
from fairdraw.language.tuning import dpo_loss, tune
from fairdraw.language.tuning.examples import Encoder, Example
from fairdraw.language.tuning.held_out import compare
from fairdraw.language.tuning.objectives import Preference, Supervised
from fairdraw.language.tuning.rows import read_rows
from fairdraw.language.tuning.scorer import Scorer
from fairdraw.language.tuning.scorers import load_scorer
from fairdraw.language.tuning.trees import Answer
from fairdraw.nets import lora

WIDE = {"hidden_size": 128, "intermediate_size": 160, "head_dim": 64}
EXACT = {"precision": "float32", "holdout": 0, "device": "cpu"}
PAIRS = [
    {"prompt": f"Question {n % 12}:", "chosen": " the fox" * (1 + n % 3), "rejected": f" dog {n}"}
    for n in range(24)
]
ANSWERS = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]


@pytest.fixture(scope="module")
def base(text_checkpoint):
    return text_checkpoint(**WIDE)


@pytest.fixture(scope="module")
def supervised(base, tmp_path_factory):
    return tune(base, ANSWERS, tmp_path_factory.mktemp("adapter"), learning_rate=3e-3, holdout=0.3)


def factors(folder):
    layers = read_adapter(folder).layers
    return np.concatenate([x.ravel() for name in sorted(layers) for x in layers[name]])


def with_peft(base, adapter, **options):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    return PeftModel.from_pretrained(model, adapter, **options)


def test_the_loss_at_known_points():
    assert dpo_loss(0.0, 0.0).item() == pytest.approx(0.6931, abs=5e-5)
    example = dpo_loss(math.log(0.75 / 0.5), math.log(0.25 / 0.5), beta=1)
    assert example.item() == pytest.approx(0.2877, abs=5e-5)
    margins = torch.tensor([1e6, -1e6], requires_grad=True)
    (losses := dpo_loss(margins, 0.0, beta=1)).sum().backward()
    assert (losses.tolist(), margins.grad.tolist()) == ([0, 1e6], [0, -1])


@pytest.mark.parametrize("rows", [PAIRS[:6], ANSWERS[:6]], ids=["dpo", "supervised"])
def test_the_loss_and_gradients_are_trls(base, supervised, tmp_path, rows):
    import trl
    from datasets import Dataset

    is_dpo, model = "chosen" in rows[0], with_peft(base, supervised.adapter, is_trainable=True)
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="<|end|>")
    options = {"use_cpu": True, "bf16": False, "report_to": "none"}
    data = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    if is_dpo:
        reference = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        peer = trl.DPOTrainer(
            model, reference, trl.DPOConfig(tmp_path, beta=0.3, **options), **data
        )
    else:
        peer = trl.SFTTrainer(model, trl.SFTConfig(tmp_path, **options), **data)
    wanted = peer.compute_loss(model, peer.data_collator(list(peer.train_dataset)))
    wanted.backward()

    examples, _ = Encoder(Tokenizer(base), [0], 280, 500, raw=True).examples(read_rows(rows))
    scorer = load_scorer("", base, torch.device("cpu"), "float32")
    objective = Preference(examples, 512, 0.3) if is_dpo else Supervised(examples, 512)
    objective.reference = objective.scores(scorer, lambda done: None)
    adapter = read_adapter(supervised.adapter)
    lora.attach(scorer.module, adapter.layers, adapter.scale)
    total, count = objective.loss(scorer, *objective.batch(np.arange(len(rows))))
    (total / count).backward()

    assert total.item() / count == pytest.approx(wanted.item(), rel=1e-4, abs=1e-6)
    ours, theirs = (
        torch.cat([x.grad.flatten() for x in each.parameters() if x.requires_grad])
        for each in (scorer, model)
    )
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize("rows", [PAIRS, ANSWERS], ids=["dpo", "supervised"])
def test_how_a_step_is_cut_into_passes_changes_nothing(base, tmp_path, monkeypatch, rows):
    whole = tune(base, rows, tmp_path / "whole", batch_size=16, epochs=2, **EXACT)
    monkeypatch.setattr(Scorer, "pass_rows", 1)
    singly = tune(base, rows, tmp_path / "singly", batch_size=16, epochs=2, **EXACT)
    assert singly.last_loss == pytest.approx(whole.last_loss, rel=1e-4)
    gaps = factors(singly.adapter) - factors(whole.adapter)
    assert np.abs(gaps).mean() < 1e-7


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_dpo_from_an_adapter_takes_that_as_its_reference(base, supervised, tmp_path, precision):
    options = {"init": supervised.adapter, "learning_rate": 1e-9, "precision": precision}
    result = tune(base, PAIRS, tmp_path, epochs=1.5, batch_size=5, holdout=0, **options)
    assert result.first_loss == pytest.approx(math.log(2), abs=1e-6)
    assert (result.examples, result.steps) == (36, 8)
    np.testing.assert_allclose(factors(tmp_path), factors(supervised.adapter), atol=1e-7)


def test_dpo_reaches_the_optimal_policy(base, tmp_path):
    """With pairs in exactly the Bradley-Terry shares, π ∝ π_ref exp(r/β) on the answers."""
    rewards, beta = np.log([1, 2, 4]), 0.5
    rows = [
        {"prompt": "Q", "chosen": "ABC"[i], "rejected": "ABC"[j]}
        for i, j in permutations(range(3), 2)
        for _ in range(round(15 * expit(rewards[i] - rewards[j])))
    ]
    options = {"beta": beta, "batch_size": len(rows), "epochs": 150, "learning_rate": 1e-3}
    tune(base, rows, tmp_path, raw=True, **options, **EXACT)
    model, tokenizer = with_peft(base, tmp_path), Tokenizer(base)
    tokens = torch.tensor([[*tokenizer.encode(f"Q{answer}"), 0] for answer in "ABC"])

    @torch.no_grad()
    def scores():
        laws = model(tokens).logits[:, :-1].log_softmax(-1)
        return laws.gather(2, tokens[:, 1:, None]).sum((1, 2)).numpy()

    tuned = scores()
    with model.disable_adapter():
        reference = scores()
    np.testing.assert_allclose(softmax(tuned), softmax(reference + rewards / beta), rtol=0.02)
    assert not np.allclose(softmax(tuned), softmax(reference + rewards), rtol=0.2)


def test_a_preference_for_short_answers_shortens_held_out_generations(base, tmp_path):
    rng = np.random.default_rng(0)
    rows = [{"prompt": f"Q{n}", "completion": "A" * rng.integers(1, 9)} for n in range(160)]
    tune(base, rows, tmp_path / "first", learning_rate=1e-2, epochs=3, **EXACT)
    pairs = [
        {"prompt": f"Q{n}", "chosen": "A" * min(lengths), "rejected": "A" * max(lengths)}
        for n in range(160)
        for lengths in [rng.choice(range(1, 9), 2, replace=False)]
    ]
    options = {"init": tmp_path / "first", "beta": 0.5, "learning_rate": 1e-3, "holdout": 0.2}
    result = tune(base, pairs, tmp_path / "second", **options)
    assert (
        result.held_out["accuracy"].before.estimate == 0.5 < result.held_out["accuracy"].after.lower
    )

    def lengths(adapter):
        model, prompts = load_model(base, adapter=adapter), [f"Q{n}" for n in range(200, 300)]
        return [len(x.token_ids) for x in generate_many(model, prompts, max_tokens=20, seed=0)]

    before, after = lengths(tmp_path / "first"), lengths(tmp_path / "second")
    assert np.mean(before) - np.mean(after) > 4 * math.hypot(np.std(before), np.std(after)) / 10


def test_the_held_out_loss_is_that_of_transformers(base, supervised, tmp_path):
    tests = [{"prompt": f"Other {n}", "completion": " the fox" * n} for n in range(1, 6)]
    result = tune(base, ANSWERS, tmp_path, test=tests + ANSWERS[:1], precision="float32")
    examples, _ = Encoder(Tokenizer(base), [0], 280, 500).examples(read_rows(tests))
    model, total = with_peft(base, tmp_path), 0
    for (answer,), _ in examples:
        tokens = torch.tensor(answer.tokens)[None]
        labels = tokens.masked_fill(torch.arange(answer.length) < answer.start, -100)
        total += model(tokens, labels=labels).loss.item() * answer.scored
    wanted = total / sum(example.answers[0].scored for example in examples)
    assert result.held_out["loss"].after.estimate == pytest.approx(wanted, rel=1e-4)
    assert result.rows["held_out"] == 5
    assert supervised.held_out["loss"].change.upper < 0


def test_the_interval_covers_when_a_prompts_pairs_go_together():
    rng, answer, repeats = np.random.default_rng(0), Answer.of([0, 0], 1), 200
    examples = [Example((answer, answer), bytes([n // 8])) for n in range(160)]
    covered, naive = 0, 0
    for _ in range(repeats):
        margins = np.repeat(rng.normal(size=20), 8) + 0.3 * rng.normal(size=160)
        after = np.stack([margins, 0 * margins], 1).ravel()
        found = compare(Preference(examples, 512, 0.1), 0 * after, after)["accuracy"].after
        covered += found.lower <= 0.5 <= found.upper
        naive += abs(found.estimate - 0.5) <= 1.96 * 0.5 / 160**0.5
    assert covered / repeats > 0.95 - 3 * (0.95 * 0.05 / repeats) ** 0.5 > naive / repeats


def test_a_stopped_run_resumes_exactly(base, supervised, tmp_path):
    def stop(progress):
        if progress.note.startswith("step 2,"):
            os.kill(os.getpid(), signal.SIGINT)

    options = {"init": supervised.adapter, "epochs": 2, "holdout": 0.3, "device": "cpu"}
    whole = tune(base, PAIRS, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt, match="--resume"):
        tune(base, PAIRS, out := tmp_path / "stopped", report=stop, **options)
    with pytest.raises(UserError, match="finish it with --resume"):
        read_adapter(out)
    for rows, changed, message in [
        (PAIRS[1:], {}, "not the data"),
        (PAIRS, {"beta": 1}, "beta is 0.1"),
        (ANSWERS, {}, "holds a dpo run"),
        (PAIRS, {"epochs": 0.1}, "new total"),
    ]:
        with pytest.raises(UserError, match=message):
            tune(base, rows, out, resume=True, **changed)
    resumed = tune(base, PAIRS, out, resume=True, device="cpu")
    assert (factors(out) == factors(whole.adapter)).all()
    assert (resumed.held_out, resumed.first_loss) == (whole.held_out, whole.first_loss)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "--rank"),
        ({"beta": 0.1}, "--beta is for DPO"),
        ({"targets": ["query"]}, "no layer 'query'.*q_proj"),
        ({"max_length": 513}, "--max-length must be from 2 to 512"),
        ({"test": PAIRS}, "both hold preferences"),
        ({"resume": True}, "no run to resume"),
    ],
)
def test_wrong_options_are_refused_and_leave_nothing(base, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        tune(base, ANSWERS, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten(base, supervised):
    with pytest.raises(UserError, match="--force"):
        tune(base, ANSWERS, supervised.adapter)
    with pytest.raises(UserError, match="holds a model"):
        tune(base, ANSWERS, base, force=True)


def test_the_commands_go_from_a_table_to_a_merged_model(base, tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "fairdraw", *map(str, arguments), "--json"]
        return json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True).stdout)

    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PAIRS))
    options = "--out", "adapter", "--rank", 2, "--holdout", 0.25, "--learning-rate", 0.01
    result = run("tune", os.path.relpath(base, tmp_path), "pairs.jsonl", *options)
    assert result["last_loss"] < result["first_loss"] == pytest.approx(math.log(2))
    assert result["examples"] + result["rows"]["held_out"] == len(PAIRS)
    assert (tmp_path / "adapter" / "loss.png").is_file()
    assert run("merge", "adapter", "--out", "merged")["model"] == str(base)
    greedy = "Question 1:", "--temperature", 0, "--max-tokens", 12
    adapted = run("generate", base, *greedy, "--adapter", "adapter")["token_ids"]
    assert adapted == run("generate", "merged", *greedy)["token_ids"]
