"""Whether a schema changes the texts that a model copies.

    python -m benchmarks.copying
    python -m benchmarks.copying --rows 60 --seed 1 --show

A seeded generator composes the texts from model-written fragments, with quotes, backslashes, Windows paths,
accents and emoji. The model copies each one in each of these ways:

  schema       into a string property, after four examples
  unguided     after the very same prompt, with no grammar. The copy is exact if it is so either as JSON
               or as the bare text between the outer quotes
  plain        as free text, after the same examples as free text
  schema-0     into a string property, after only an instruction and the default system message
  plain-0      as free text, after only that instruction

Free text is read without its outer whitespace.
"""

import argparse
import json
import random
from collections import Counter
from typing import Any

import batchgen
from benchmarks.models import pinned

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WAYS = ("schema", "unguided", "plain", "schema-0", "plain-0")
SYSTEM = "Copy the text exactly, character for character. Add nothing."
PROMPT = "Text: {{ text }}"
SCHEMA = {"type": "object", "properties": {"copy": {"type": "string"}}, "required": ["copy"]}
EXAMPLES = [
    'The porter called it "a bargain" and went home.',
    r"Backups go to E:\archive\march\full.bak",
    """"Björk's café," he says, "sells a 9" tart" 🥧""",
    r"Write \alpha for the angle, not the word!",
]

FRAGMENTS = {
    "name": [
        "José",
        "Zoë",
        "François",
        "Søren",
        "Müller",
        "Łukasz",
        "Núñez",
        "Renée",
        "Çelik",
        "Dvořák",
        "Håkon",
        "Inês",
    ],
    "place": ["São Paulo", "Zürich", "Kraków", "Málaga", "Reykjavík", "Besançon", "Tromsø", "Győr"],
    "emoji": ["😴", "🎉", "👍", "🚀", "🔥", "☕", "🐛", "✅", "📦", "🙏"],
    "thing": ["nail", "pipe", "monitor", "bolt", "plank", "tablet", "wheel", "ruler", "shelf", "hose"],
    "size": ["2", "3.5", "6", "8", "12", "15.6", "24", "27"],
    "saying": ["not today", "almost done", "good enough", "see you later", "out of stock", "never again"],
    "word": ["urgent", "draft", "final", "broken", "approved", "spare", "fragile"],
    "drive": ["C:", "D:", "Z:", r"\\nas", r"\\files01"],
    "folder": [
        "temp",
        "new",
        "Users",
        "reports",
        "bin",
        "tools",
        "finance",
        "logs",
        "Windows",
        "backup",
        "users",
        "notes",
        "test",
    ],
    "file": [
        "report.txt",
        "notes.md",
        "table.xlsx",
        "budget.csv",
        "run.bat",
        "ticket.pdf",
        "final.docx",
        "update.log",
    ],
    "code": [r"\d+", r"\n", r"\t", r"\s*\w+", r"\r\n", r"\bcat\b", r"\frac{1}{2}", r"\theta", r"\\", r"a\b"],
}
SENTENCES = {
    "quotes": [
        '{name} said "{saying}" and hung up.',
        'The label reads "{word}", but the box is empty.',
        '"{Saying}," {name} replied.',
        'Mark it "{word}" or "{word}" before noon.',
        'Her answer was "{saying}"',
        'Set status="{word}" in the form.',
        'It\'s what {name} calls "{word}" work.',
    ],
    "inches": [
        'We need a {size}" {thing} and a hammer.',
        'The {thing} is {size}" wide, not {size}".',
        'Order two {size}" x {size}" panels.',
    ],
    "paths": [
        "Open {path} and check the totals.",
        "The file is at {path}",
        'Run "{path}" as admin.',
        "{name} moved {path} to {directory} yesterday.",
        "Everything is saved under {directory}\\",
    ],
    "backslashes": [
        "Split the line on {code} first.",
        "Replace {code} with {code} in the script.",
        'The pattern "{code}" matches nothing.',
        "Log in as CORP\\{folder} please.",
    ],
    "accents": [
        "{name} flew from {place} to {place}.",
        "A crème brûlée for {name}, s'il vous plaît.",
        "{name} and {name} met in {place}.",
    ],
    "emoji": [
        "Shipped it {emoji} thanks {name}!",
        "Long day {emoji}{emoji} see you in {place}.",
        "{emoji} All done.",
    ],
}


class Blanks(dict[str, str]):
    """Gives a fresh fragment for each blank of a sentence."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng

    def __missing__(self, blank: str) -> str:
        if blank == "directory":
            return "\\".join([self["drive"], *(self["folder"] for _ in range(self._rng.randint(1, 2)))])
        if blank == "path":
            return self["directory"] + "\\" + self["file"]
        return self["saying"].capitalize() if blank == "Saying" else self._rng.choice(FRAGMENTS[blank])


def compose(count: int, seed: int) -> list[str]:
    """Different texts of one or two sentences."""
    rng, texts = random.Random(seed), dict[str, None]()
    while len(texts) < count:
        kinds = rng.sample(list(SENTENCES), rng.randint(1, 2))
        texts[" ".join(rng.choice(SENTENCES[kind]).format_map(Blanks(rng)) for kind in kinds)] = None
    return list(texts)


def job_keys(way: str) -> dict[str, Any]:
    keys: dict[str, Any] = {"schema": SCHEMA if way.startswith("schema") else None, "max_tokens": 96}
    if way.endswith("-0"):
        return keys | {"prompt": "Copy this text exactly:\n{{ text }}"}
    shown = {
        "schema": [{"copy": text} for text in EXAMPLES],
        "unguided": [json.dumps({"copy": text}, ensure_ascii=False) for text in EXAMPLES],
        "plain": EXAMPLES,
    }
    examples = [
        {"input": {"text": t}, "output": output} for t, output in zip(EXAMPLES, shown[way], strict=True)
    ]
    return keys | {"system": SYSTEM, "prompt": PROMPT, "examples": examples}


def readings(way: str, copy: str | None) -> list[str | None]:
    if copy is None or way.startswith("schema"):
        return [copy]
    if way.startswith("plain"):
        return [copy.strip()]
    bare = copy.partition('": "')[2].rpartition('"')[0]
    try:
        return [bare, json.loads(f'"{bare}"', strict=False)]
    except ValueError:
        return [bare]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", action="append", choices=WAYS)
    parser.add_argument("--show", action="store_true", help="print each copy that is not exact")
    arguments = parser.parse_args()
    texts = compose(arguments.rows, arguments.seed)
    for way in arguments.only or WAYS:
        table = batchgen.generate({"text": texts}, model=pinned(arguments.model), **job_keys(way))
        pairs = zip(texts, table.column(1).to_pylist(), strict=True)
        wrong = [(text, copy) for text, copy in pairs if text not in readings(way, copy)]
        for text, copy in wrong if arguments.show else ():
            print(f"  text: {text}\n  copy: {copy}\n")
        figures = {"way": way, "rows": len(texts), "exact": len(texts) - len(wrong)}
        print(json.dumps(figures | {"statuses": Counter(table["_status"].to_pylist())}), flush=True)


if __name__ == "__main__":
    main()
