"""Table questions in other people's words, read from two public sets in `ADDENDA_TEST_DATA`.

- `dabench/` is InfiAgent-DABench's `examples/DA-Agent/data`. Each question fixes the form of its
  answer, such as `@mean_fare[34.65]`.
- `WikiTableQuestions/` is that repository, by Panupong Pasupat and Percy Liang.

Questions are taken in each set's own order, one for each table. The first few are for tuning, and
the rest are unseen.
"""

import csv
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.tasks.scenario import Question, Scenario

_LARGEST_TABLE = 1_000_000  # bytes


def read_public_tasks() -> Iterator[tuple[str, bool, Scenario]]:
    """Each task's name, whether it is unseen, and the task. None, where the sets are missing."""
    if not (data := os.environ.get("ADDENDA_TEST_DATA")):
        return
    for read, name, seen, unseen in [
        (_dabench, "dabench", 5, 8),
        (_wiki_tables, "WikiTableQuestions", 3, 4),
    ]:
        if (folder := Path(data, name)).is_dir():
            tasks = zip(range(seen + unseen), _one_for_each_table(read(folder)), strict=False)
            yield from ((task, number >= seen, scenario) for number, (task, scenario) in tasks)


def _one_for_each_table(tasks: Iterable[tuple[str, Scenario]]) -> Iterator[tuple[str, Scenario]]:
    tables = set()
    for name, scenario in tasks:
        if (table := tuple(scenario.files.values())) not in tables:
            tables.add(table)
            yield name, scenario


def _dabench(folder: Path) -> Iterator[tuple[str, Scenario]]:
    """The questions that the set calls easy."""
    labels = {row["id"]: row["common_answers"] for row in _rows(folder / "da-dev-labels.jsonl")}
    for row in _rows(folder / "da-dev-questions.jsonl"):
        table = folder / "da-dev-tables" / row["file_name"]
        if row["level"] == "easy" and table.is_file() and table.stat().st_size < _LARGEST_TABLE:
            prompt = (
                f"{row['question']}\n{row['constraints']}\nThe data is in {table.name}.\n"
                f"Answer in this format: {row['format']}"
            )
            fields = tuple((name, _value(text)) for name, text in labels[row["id"]])
            question = Question(prompt, fields=fields)
            yield f"dabench_{row['id']}", Scenario((question,), {table.name: _text(table)})


def _wiki_tables(folder: Path) -> Iterator[tuple[str, Scenario]]:
    with open(folder / "data/pristine-unseen-tables.tsv", encoding="utf-8") as questions:
        for row in csv.DictReader(questions, delimiter="\t", quoting=csv.QUOTE_NONE):
            expected = tuple(map(_value, row["targetValue"].split("|")))
            question = Question(f"By table.tsv, {row['utterance']}", expected)
            table = _text((folder / row["context"]).with_suffix(".tsv"))
            yield (
                f"wiki_{row['id'].removeprefix('nu-')}",
                Scenario((question,), {"table.tsv": table}),
            )


def _rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in _text(path).splitlines()]


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _value(text: str) -> str | float:
    try:
        return float(text.replace(",", ""))
    except ValueError:
        return text
