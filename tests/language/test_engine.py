import queue
import threading
from dataclasses import replace

import pytest

from fairdraw.language import BusyError, Engine, generate, generate_many, load_model
from fairdraw.language.interface import Cache
from fairdraw.language.memory import Memory, Reading

FIXED = {"raw": True, "max_tokens": 12, "seed": 1, "draft_length": 3}


def ask(engine, prompts, **options):
    """Gives the job, and a function that waits for its results or its failure."""
    arrived = queue.Queue()
    job = engine.submit(prompts, lambda row, piece: arrived.put(piece), **options)

    def wait():
        results = []
        while len(results) < len(prompts):
            if isinstance(piece := arrived.get(timeout=60), Exception):
                return piece
            results += [piece.result] if piece.result else []
        return sorted(results, key=lambda result: result.row)

    return job, wait


def watched(model, watch):
    """A copy of `model` that shows each pass of its target to `watch`."""
    from copy import copy

    network = copy(model.network)
    run = network._run_pass
    network._run_pass = lambda parts: (watch(parts), run(parts))[1]
    return replace(model, network=network)


@pytest.fixture(params=["llama", "gpt2", "gemma"])
def reading(request, text_checkpoint):
    """A drafting model, a copy whose target lists the tokens it reads, that list, and a text."""
    folder, read = text_checkpoint(request.param, head_dim=34), []
    plain = load_model(folder, draft=text_checkpoint(num_hidden_layers=1))
    model = watched(plain, lambda parts: read.extend(x for part in parts for x in part.tokens))
    return plain, model, read, "The quick brown fox 1234567890. " * 8


def test_earlier_turns_are_not_read_again_and_change_no_text(reading):
    plain, model, read, start = reading
    with Engine(model) as engine:
        (first,) = ask(engine, [start], **FIXED)[1]()
        for prompt in (start + "And then?", start[:100] + "No.", start + "And then? More."):
            read.clear()
            job, wait = ask(engine, [prompt], **FIXED)
            assert wait()[0].token_ids == generate(plain, prompt, **FIXED).token_ids
            assert job.cached_tokens > first.prompt_tokens / 4
            assert len(read) < 15 + 4 * FIXED["max_tokens"] < first.prompt_tokens


def test_memory_keeps_the_latest_within_its_room():
    memory = Memory(10)

    def keep(tokens, asked):
        memory.keep(Reading(tokens, Cache(len(tokens), None, len(tokens)), None), asked)

    def known(*prompt):
        return len(found.tokens) if (found := memory.recall([*prompt, 0])) else 0

    keep([1, 2, 3, 4], 3)
    keep([5, 6, 7, 8], 3)
    keep([5, 6, 7, 9, 9, 9], 5)  # the next turn takes its predecessor's room
    assert (known(5, 6, 7, 9, 9), known(5, 6, 7, 8), known(1, 2, 3, 4, 5)) == (5, 3, 4)
    keep([7, 7], 2)
    assert (known(1, 2), known(5, 6)) == (2, 0)
    keep(list(range(20, 40)), 20)
    assert (known(*range(20, 40)), known(7, 7)) == (20, 0)


def test_a_long_prompt_does_not_stall_a_text_under_way(llama):
    go, order = threading.Event(), []
    model = watched(load_model(llama, draft="none"), lambda parts: go.wait())
    with Engine(replace(model, end_tokens=frozenset())) as engine:
        for name, prompt in (("short", "a"), ("long", "123456789 " * 45)):
            engine.submit([prompt], lambda *_, name=name: order.append(name), **FIXED)
        go.set()
        ask(engine, ["b"], **FIXED | {"max_tokens": 30})[1]()
    assert order.index("long") >= 450 // model.network.pass_tokens


def test_a_failed_pass_is_told_to_its_callers_and_the_engine_goes_on(llama):
    faults = [MemoryError()]

    def fail_once(parts):
        if faults:
            raise faults.pop()

    with Engine(watched(load_model(llama, draft="none"), fail_once)) as engine:
        assert isinstance(ask(engine, ["a", "b"], **FIXED)[1](), MemoryError)
        assert [result.prompt for result in ask(engine, ["c", "d"], **FIXED)[1]()] == ["c", "d"]
        assert engine.load == 0


def test_a_full_queue_refuses_until_a_job_is_cancelled(llama):
    go = threading.Event()
    with Engine(watched(load_model(llama, draft="none"), lambda _: go.wait()), 1, 1) as engine:
        job, _ = ask(engine, ["a", "b"], **FIXED)
        with pytest.raises(BusyError):
            ask(engine, ["c"], **FIXED)
        job.cancel()
        _, wait = ask(engine, ["c"], **FIXED)
        go.set()
        assert wait()[0].prompt == "c"


def test_a_start_that_prompts_share_is_read_once_and_changes_no_text(reading):
    plain, model, read, start = reading
    prompts = [start + "And then?", start + "And then?", start[:100] + "No.", start[:100] + "Yes."]
    with Engine(model, cache_tokens=0) as engine:
        together = ask(engine, prompts, **FIXED)[1]()
    apart = generate_many(plain, prompts, batch_size=1, **FIXED)
    assert [each.token_ids for each in together] == [each.token_ids for each in apart]
    passed = sum(each.drafted + each.target_passes for each in together)
    assert len(read) - passed < together[0].prompt_tokens + 10
