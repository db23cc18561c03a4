"""The text of a Lark grammar: its definitions, its size, and the same language as a single terminal."""

import json
import re
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from batchgen.errors import JobError
from batchgen.grammar.limits import MAX_GRAMMAR_BYTES, MAX_RULES, MAX_TERMINALS, MAX_UNICODE_CLASSES

# Any text has tokens, and llguidance is left to say what is wrong with them.
_TOKEN = re.compile(
    r'[ \t\r]+|(?://|#).*|(?P<token>"(?:[^"\\\n]|\\.)*+"?i?|/(?:[^/\\]|\\.)*+/?[imslux]*|<[^<>\s]*+>?'
    r"|%\w+|[!?]{0,2}_?[a-z][\w-]*(?<!-)|_?[A-Z][A-Z0-9_-]*|\d+|->|\.\.|::|[\s\S])"
)
_NAME = re.compile(r"[!?]{0,2}(_?[a-zA-Z][\w-]*)")
_TAKES_JSON = ("%json", "%regex", "%llguidance", "%int_ranges")
_UNICODE_CLASS = re.compile(r"\\[wWdDpP]")
_MAX_FLAT_BYTES = 100_000


@dataclass
class Definition:
    options: list[str]  # the tokens between a rule's name and its colon, such as `[lazy]`
    body: list[str]


@dataclass
class LarkSource:
    definitions: dict[str, Definition] = field(default_factory=dict)
    directives: list[list[str]] = field(default_factory=list)  # `%ignore`, `%import` and the like

    @classmethod
    def read(cls, text: str) -> "LarkSource":
        """Raises JobError when llguidance could not compile it in a short time."""
        source, statements = cls(), _statements(text)
        for tokens in statements:
            if (name := name_in(tokens[0])) and ":" in tokens:
                colon = tokens.index(":")
                source.definitions[name] = Definition(tokens[1:colon], tokens[colon + 1 :])
            else:
                source.directives.append(tokens)
        if sum(1 + tokens.count("(") + tokens.count("[") for tokens in statements) > MAX_RULES:
            raise JobError(f"grammar: more than the limit of {MAX_RULES:,} rules and groups. Simplify it")
        rules = (each for name, each in source.definitions.items() if not is_terminal(name))
        if len({token for each in rules for token in each.body if token[0] in '"/%'}) > MAX_TERMINALS:
            raise JobError(
                f"grammar: its rules have more than the limit of {MAX_TERMINALS:,} different terminals. "
                "List the words in one upper-case terminal"
            )
        patterns = (token for tokens in statements for token in tokens if token[0] == "/")
        if sum(map(_unicode_classes, patterns)) > MAX_UNICODE_CLASSES:
            raise JobError(
                f"grammar: more than the limit of {MAX_UNICODE_CLASSES:,} classes such as \\w. "
                "Define each once, as a terminal"
            )
        source._check_terminals()
        return source

    @property
    def counts_tokens(self) -> bool:
        """Whether it speaks of the model's tokens, so that a matcher over bytes would misread it."""
        return any(
            "max_tokens" in each.options or any(token.startswith("<[") for token in each.body)
            for each in self.definitions.values()
        )

    def as_one_terminal(self) -> str | None:
        """None when a rule recurses or needs the parser.

        llguidance's lexer takes all that a terminal can match and never gives any back, so it cannot finish
        `/a+/ "a"`. Within one terminal it follows every reading.
        """
        if any(not tokens[0].startswith(("%import", "%llguidance")) for tokens in self.directives):
            return None
        if any(each.options or any(t[0] in "%<@:" for t in each.body) for each in self.definitions.values()):
            return None
        try:
            if self._sizes(list(self.definitions)).get("start", 0) > _MAX_FLAT_BYTES:
                return None
        except CycleError:
            return None
        names = {name: f"RULE_{n}_" for n, name in enumerate(self.definitions) if not is_terminal(name)}
        lines = [f"start: {names['start']}", *map(" ".join, self.directives)]
        for name, each in self.definitions.items():
            body = " ".join(names.get(name_in(token), token) for token in each.body)
            lines.append(f"{names.get(name, name)}: {body}")
        return "\n".join(lines)

    def _check_terminals(self) -> None:
        try:
            sizes = self._sizes(list(filter(is_terminal, self.definitions)))
        except CycleError as error:
            raise JobError(
                f"grammar: the terminal {error.args[1][0]} contains itself. Only lower-case rules recurse"
            ) from error
        if name := next((name for name, size in sizes.items() if size > MAX_GRAMMAR_BYTES), None):
            raise JobError(
                f"grammar: with the terminals that it uses spelled out, {name} passes the limit of "
                f"{MAX_GRAMMAR_BYTES >> 20} MiB. Make it a lower-case rule"
            )

    def _sizes(self, names: list[str]) -> dict[str, int]:
        """The length of each of these definitions, with the others among them spelled out."""
        sizes = {name: sum(map(len, self.definitions[name].body)) for name in names}
        uses = {name: [n for n in map(name_in, self.definitions[name].body) if n in sizes] for name in names}
        for name in TopologicalSorter(uses).static_order():
            sizes[name] = min(sizes[name] + sum(sizes[used] for used in uses[name]), MAX_GRAMMAR_BYTES + 1)
        return sizes


def name_in(token: str) -> str:
    """Empty unless the token names a rule or a terminal."""
    return match[1] if (match := _NAME.fullmatch(token)) else ""


def is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def _statements(text: str) -> list[list[str]]:
    """The tokens of each definition or directive, without aliases. One with JSON is a single token."""
    statements: list[list[str]] = []
    position, is_new_line = 0, True
    while match := _TOKEN.match(text, position):
        position, token = match.end(), match["token"]
        if token in _TAKES_JSON:
            try:
                position = json.JSONDecoder().raw_decode(text, text.index("{", position))[1]
            except (ValueError, RecursionError):
                position = len(text)
            token = text[match.start() : position]
        if token == "\n":
            is_new_line = True
        elif token:
            if is_new_line and (token != "|" or not statements):
                statements.append([])
            tokens, is_new_line = statements[-1], False
            if len(tokens) > 1 and tokens[-1] == "->" and tokens[0] != "%import":
                tokens.pop()
            else:
                tokens.append(token)
    return statements


def _unicode_classes(pattern: str) -> int:
    """Each takes llguidance a table of hundreds of ranges, and so may any class whose case is ignored."""
    ignores_case = "i" in pattern.rpartition("/")[2] or re.search(r"\(\?[a-z]*i", pattern)
    return len(_UNICODE_CLASS.findall(pattern)) + (pattern.count("[") if ignores_case else 0)
