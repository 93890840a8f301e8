"""The command `generate`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fairdraw.cli.options import (
    AdapterName,
    AsJson,
    Device,
    Draft,
    Force,
    LanguageModelName,
    MinP,
    Raw,
    RepetitionPenalty,
    System,
    Temperature,
    TopK,
    TopP,
    Weights,
)
from fairdraw.cli.output import shared_work, show
from fairdraw.errors import UserError

if TYPE_CHECKING:
    from fairdraw.language import Generation, Options, TableResult, TextModel


def generate(
    model: LanguageModelName,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="Default: standard input.")
    ] = None,
    prompts: Annotated[
        Path | None, Option(metavar="TABLE", help="A table of prompts, to decode in batches.")
    ] = None,
    column: Annotated[str, Option(help="The column of --prompts.")] = "prompt",
    out: Annotated[
        Path | None, Option(metavar="TABLE", help="Where the results of --prompts go.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Keep the rows that --out has.")] = False,
    batch_size: Annotated[int, Option(help="Prompts that share a pass.")] = 8,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: RepetitionPenalty = None,
    max_tokens: Annotated[
        int | None, Option(help="New tokens. Default: the model's, or 1024.")
    ] = None,
    stop: Annotated[list[str] | None, Option(help="End the text before this; may repeat.")] = None,
    raw: Raw = False,
    system: System = None,
    key: Annotated[
        Path | None, Option("--key", metavar="KEY", help="Mark the text with this key.")
    ] = None,
    adapter: AdapterName = None,
    draft: Draft = "auto",
    lookup: Annotated[bool, Option(help="Draft by lookup beside a draft model.")] = True,
    draft_length: Annotated[
        int | None, Option(help="Draft tokens a round. Default: as many as pay.")
    ] = None,
    rule: Annotated[str, Option(help="How drafts are verified: block or token.")] = "block",
    weights: Weights = "stored",
    probabilities: Annotated[
        bool, Option("--probabilities", help="Report each token's probability.")
    ] = False,
    seed: Annotated[int | None, Option(help="Default: a new one, which is printed.")] = None,
    device: Device = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Generate text with exactly the model's own law, faster."""
    from fairdraw.files.prompts import PromptTable
    from fairdraw.language import generate_table, load_model
    from fairdraw.language.options import Settings
    from fairdraw.language.prompt_table import check_output
    from fairdraw.watermark import load_key

    options: Options = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "max_tokens": max_tokens,
        "stop": stop or None,
        "seed": seed,
        "raw": raw,
        "system": system,
        "rule": rule,
        "draft_length": draft_length,
        "probabilities": probabilities,
        "key": key and load_key(key),
    }

    def load() -> TextModel:
        return load_model(
            model, adapter=adapter, draft=draft, lookup=lookup, weights=weights, device=device
        )

    # Whatever can be refused is refused before the model loads.
    Settings.from_options(options)
    if prompts is None:
        if out or resume:
            raise UserError("--out and --resume go with --prompts. Redirect one text with >.")
        if prompt is None and (sys.stdin.isatty() or not (prompt := sys.stdin.read())):
            raise UserError("Give a PROMPT, text on standard input, or --prompts TABLE.")
        _stream_one(load(), prompt, options, as_json)
        return
    if prompt is not None:
        raise UserError("Give either a PROMPT or --prompts, not both.")
    check_output(table := PromptTable(prompts, column), out, resume, force)
    loaded: TextModel

    def tell(result: Generation) -> None:
        if as_json or not out:
            show(as_json, result.as_dict(), f"[{result.row}] {result.text}\n")
            _show_probabilities(loaded, result, as_json)

    with shared_work() as report:
        loaded = load()
        totals = generate_table(
            loaded,
            table,
            out,
            batch_size=batch_size,
            resume=resume,
            force=force,
            each=tell,
            report=report,
            **options,
        )
    if out:
        print(f"Wrote {out}: {totals.rows:,} new rows, {totals.resumed:,} kept.", file=sys.stderr)
    if totals.rows:
        _summarise(totals, totals.tokens, totals.seconds, "prompts included")


def _stream_one(model: TextModel, prompt: str, options: Options, as_json: bool) -> None:
    from fairdraw.language import stream

    for piece in stream(model, prompt, **options):
        if not as_json:
            print(piece.text, end="", flush=True)
        if result := piece.result:
            show(as_json, result.as_dict(), "")
            _show_probabilities(model, result, as_json)
            reading = f"after {result.prompt_seconds:.2f} s for the prompt"
            _summarise(
                result, len(result.token_ids), result.seconds - result.prompt_seconds, reading
            )
            if result.finish_reason == "length" and options["max_tokens"] != len(result.token_ids):
                print("The text was cut at the token limit or the context's end.", file=sys.stderr)


def _show_probabilities(model: TextModel, result: Generation, as_json: bool) -> None:
    if result.probabilities and not as_json:
        for token, probability in zip(result.token_ids, result.probabilities, strict=True):
            print(f"{probability:.4f}\t{token}\t{model.tokenizer.decode([token])!r}")


def _summarise(run: Generation | TableResult, tokens: int, seconds: float, note: str) -> None:
    kept = f"{run.accepted / run.drafted:.0%} of {run.drafted:,}" if run.drafted else "no"
    print(
        f"{tokens:,} tokens at {tokens / seconds:.1f} a second, {note}; {kept} draft tokens "
        f"accepted; {tokens / run.target_passes:.2f} tokens per target pass; seed {run.seed}.",
        file=sys.stderr,
    )
