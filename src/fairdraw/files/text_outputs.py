"""Writing sampled texts, in the form that the path's ending asks for."""

from collections.abc import Iterable
from pathlib import Path

from fairdraw.errors import UserError
from fairdraw.files.atomic import atomic_path, refuse_overwrite
from fairdraw.files.outputs import output_suffix, refuse_file_as_folder, sample_folder, sample_name
from fairdraw.files.prompts import Prompts
from fairdraw.files.table_writer import TABLE_SUFFIXES, beside, refuse_input, write_table

_RULE = "\n" + "-" * 40 + "\n"


def check_text_output(path: Path, prompts: object, force: bool) -> None:
    if output_suffix(path) not in ("", ".txt", *TABLE_SUFFIXES):
        raise UserError(
            f"Cannot write texts to {path}. Give a folder, a .txt, or a table such as .csv."
        )
    refuse_file_as_folder(path)
    refuse_input(path, [prompts])
    refuse_overwrite(path, force)


def separator(are_targets: bool) -> str:
    """What stands between samples in plain text."""
    return "\n" if are_targets else _RULE


def write_texts(
    path: Path, texts: Iterable[str], count: int, prompts: Prompts | None, are_targets: bool
) -> None:
    """Text i came from prompt i, in turn. A table gets those too, with their other columns."""
    if not (suffix := output_suffix(path)):
        with sample_folder(path) as staging:
            for index, text in enumerate(texts):
                (staging / f"{sample_name(index, count)}.txt").write_text(text, "utf-8")
    elif suffix == ".txt":
        with atomic_path(path) as staged, staged.open("w", encoding="utf-8") as file:
            for number, text in enumerate(texts, 1):
                file.write(text + (separator(are_targets) if number < count else "\n"))
    else:
        import polars as pl

        asked, made = ("source", "target") if are_targets else ("prompt", "text")
        table = pl.DataFrame({made: list(texts)})
        if prompts:
            rows = [index % len(prompts.texts) for index in range(count)]
            table.insert_column(0, pl.Series(asked, prompts.texts)[rows])
            if prompts.others is not None and prompts.others.width:
                table = beside(prompts.others[rows], table).select(
                    asked, made, pl.exclude(asked, made)
                )
        write_table(path, table)
