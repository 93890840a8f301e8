"""The scorers against transformers with peft, one plain sequence at a time."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from fairdraw.files.adapters import read_adapter
from fairdraw.language.tuning import stock
from fairdraw.language.tuning.cpu import decoder
from fairdraw.language.tuning.cpu.decoder import CpuScorer
from fairdraw.language.tuning.scorers import load_scorer
from fairdraw.language.tuning.stock import StockScorer
from fairdraw.language.tuning.trees import Answer, Tree, passes
from fairdraw.nets import lora

WIDE = {"hidden_size": 128, "intermediate_size": 160, "head_dim": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
CPU = torch.device("cpu")

rng = np.random.default_rng(0)
OPENING, FIRST, SECOND = (rng.integers(2, 280, size).tolist() for size in (9, 50, 3))
ANSWERS = [
    Answer.of([*OPENING, *prompt, *rng.integers(2, 280, size)], len(OPENING) + len(prompt))
    for prompt, size in [(FIRST, 40), (SECOND, 1), (FIRST, 7), (SECOND, 33), ([], 5)]
]
ANSWERS += [ANSWERS[0], Answer.of([5, 6], 1)]
WEIGHTS = torch.tensor(rng.standard_normal(len(ANSWERS)), dtype=torch.float32)

texts = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=7), min_size=1, max_size=8)


@given(texts, st.randoms(use_true_random=False))
def test_a_tree_holds_each_start_once_and_scores_each_answer(texts, random):
    answers = [Answer.of(text, random.randrange(1, len(text))) for text in texts]
    tree = Tree.of(answers)
    starts = [tuple(tree.tokens[seen]) for seen in tree.visible()]
    assert sorted(starts) == sorted({tuple(x[:end]) for x in texts for end in range(1, len(x))})
    assert [len(start) - 1 for start in starts] == tree.positions.tolist()
    for owner, (text, answer) in enumerate(zip(texts, answers, strict=True)):
        own = tree.terms[tree.owners == owner]
        scored = [[*starts[tree.sources[term]], tree.targets[term]] for term in own]
        assert scored == [text[: end + 1] for end in range(answer.start, len(text))]


@given(texts, st.integers(1, 30))
def test_passes_hold_every_item_once(texts, most_rows):
    groups = list(passes(range(len(texts)), lambda i: (Answer.of(texts[i], 1),), most_rows))
    assert all(groups)
    assert sorted(index for group in groups for index in group) == list(range(len(texts)))


def by_peft(folder, out, targets="all-linear"):
    """The answers' scores and their gradients, under a random adapter that is saved in `out`."""
    torch.manual_seed(0)
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        LoraConfig(r=3, lora_alpha=2, target_modules=targets, init_lora_weights=False),
    ).eval()
    model.save_pretrained(out)
    scores = []
    for answer in ANSWERS:
        tokens = torch.tensor(answer.tokens)
        laws = model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(-1)
        scores.append(laws.gather(1, tokens[1:, None])[answer.start - 1 :].sum())
    (torch.stack(scores) @ WEIGHTS).backward()
    return torch.stack(scores).detach(), gradients(model)


def gradients(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


def errors(folder, out, precision="float32", targets="all-linear"):
    wanted, wanted_gradients = by_peft(folder, out, targets)
    scorer, adapter = load_scorer("", folder, CPU, precision), read_adapter(out)
    lora.attach(scorer.module, adapter.layers, adapter.scale)
    scores = scorer.train()(ANSWERS)
    (scores @ WEIGHTS).backward()
    with torch.no_grad():
        assert torch.equal(scorer(ANSWERS), scores)
    pairs = (scores, wanted), (gradients(scorer), wanted_gradients)
    return scorer, max(((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in pairs)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("runtime", "shares", "kind", "options"),
    [
        (CpuScorer, True, "llama", WIDE),
        (CpuScorer, True, "llama", WIDE | {"tie_word_embeddings": True, "dtype": "float16"}),
        (CpuScorer, True, "llama", WIDE | {"attention_bias": True, "mlp_bias": True}),
        (CpuScorer, True, "mistral", WIDE | {"sliding_window": 20, "num_key_value_heads": 1}),
        (CpuScorer, True, "qwen2", WIDE | WINDOW | {"num_key_value_heads": 4}),
        (CpuScorer, True, "qwen3", WIDE | {"head_dim": 128, "dtype": "float32"}),
        (StockScorer, True, "llama", {}),
        (StockScorer, True, "gpt2", {}),
        (StockScorer, False, "mistral", {"sliding_window": 20}),
        (StockScorer, True, "gemma2", {"final_logit_softcapping": 2.0, "head_dim": 16}),
        (StockScorer, False, "bloom", {}),
        (StockScorer, False, "lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_scores_and_gradients_are_pefts(text_checkpoint, tmp_path, runtime, shares, kind, options):
    scorer, error = errors(text_checkpoint(kind, **options), tmp_path)
    assert isinstance(scorer, runtime)
    assert error < 1e-4
    trees = []
    scorer.predict = lambda tree: trees.append(tree) or torch.zeros(len(tree.targets))
    scorer(ANSWERS)
    assert len(trees) == (1 if shares else len(ANSWERS))


def test_only_some_layers_may_be_adapted(text_checkpoint, tmp_path):
    assert errors(text_checkpoint(**WIDE), tmp_path, targets=["v_proj", "up_proj"])[1] < 1e-4


@pytest.mark.parametrize("options", [WIDE, {}])
def test_bfloat16_is_near_and_not_equal(text_checkpoint, tmp_path, options):
    assert 1e-4 < errors(text_checkpoint(**options), tmp_path, "bfloat16")[1] < 0.08


@pytest.mark.parametrize("options", [WIDE, {}])
@pytest.mark.parametrize("share", [0, 1000])
def test_saving_memory_changes_nothing(text_checkpoint, tmp_path, monkeypatch, options, share):
    for module in (decoder, stock):
        monkeypatch.setattr(module, "KEPT_SHARE", share)
        monkeypatch.setattr(module, "LOGITS_AT_ONCE", 1)
    assert errors(text_checkpoint(**options), tmp_path)[1] < 1e-4


def test_the_kernels_also_hold_with_narrow_vectors():
    from llvmlite.binding import get_host_cpu_features

    if not get_host_cpu_features().get("avx512f"):
        pytest.skip("The other tests already run with narrow vectors.")
    other = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "CpuScorer and qwen"]
    subprocess.run(command, env=other, check=True)
