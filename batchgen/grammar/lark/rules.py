"""A Lark grammar as a tree over characters, which matches at least the texts that llguidance allows."""

import json
import re
from collections import deque
from functools import cache

from batchgen.grammar.lark.earley import parts_of
from batchgen.grammar.lark.syntax import Definition, LarkSource, is_terminal, name_in
from batchgen.grammar.limits import MAX_PATTERN_STEPS, MAX_SHORTEST
from batchgen.grammar.regex import charsets
from batchgen.grammar.regex.patterns import EMPTY, Chars, Concat, Either, Regex, Repeat, parse_pattern

_DIGITS = "[0-9]+"
_DECIMAL = rf"({_DIGITS}\.[0-9]*|\.{_DIGITS})"
_EXPONENT = f"[eE][+-]?{_DIGITS}"
_FLOAT = f"({_DECIMAL}({_EXPONENT})?|{_DIGITS}{_EXPONENT})"
_NUMBERS = {"INT": _DIGITS, "FLOAT": _FLOAT, "NUMBER": f"({_DIGITS}|{_FLOAT})"}
_COMMON = {  # what `%import common` offers, but for comments
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?{pattern}" for name, pattern in _NUMBERS.items()},
    **{"DIGIT": "[0-9]", "HEXDIGIT": "[0-9a-fA-F]", "DECIMAL": _DECIMAL, "_EXP": _EXPONENT},
    **{"LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[a-zA-Z]", "WORD": "[a-zA-Z]+"},
    **{"CNAME": "[a-zA-Z_][a-zA-Z0-9_]*", "ESCAPED_STRING": r'"([^"\\]|\\.)*"', "NEWLINE": r"(\r?\n)+"},
    **{"WS": r"[ \t\f\r\n]+", "WS_INLINE": r"[ \t]+", "CR": r"\r", "LF": r"\n"},
}
_TIMES = {"?": (0, 1), "*": (0, None), "+": (1, None)}
# Rust's parser passes over spaces in these places, where Python's takes them as text.
_SPACED = re.compile(r"\(\?[a-zA-Z]*x|\{[\d,]*\s[\d,\s]*\}")
_UNICODE_TABLES = re.compile(r"\\[wWdDsSpP]|\(\?[a-zA-Z]*i")
_UNKNOWN = Repeat(Chars(charsets.ANY), 0, None)  # stands for a part that only llguidance can read


class _Unreadable(Exception):
    pass


class Rules:
    """`start` is the tree. `terminals` holds each part of it that llguidance's lexer takes at once."""

    def __init__(self, source: LarkSource) -> None:
        self.terminals: list[Regex] = []
        self.uses_unicode_tables = False  # whose version here may not be llguidance's
        self._steps = 0
        self._gap: Regex = EMPTY  # what `%ignore` allows after each terminal
        self._rules = {name: Either((_UNKNOWN,)) for name in source.definitions}
        self._literal = cache(self._literal_token)
        self._character = cache(lambda character: Chars(charsets.of(character)))
        for tokens in source.directives:
            if tokens[0] == "%import":
                self._import(list(filter(None, map(name_in, tokens[2:]))), is_renamed="->" in tokens)
        ignored = [
            self._body(each[1:], in_terminal=True) for each in source.directives if each[0] == "%ignore"
        ]
        self.terminals += ignored
        self._gap = Repeat(Either(tuple(ignored)), 0, None) if ignored else EMPTY
        for name, definition in source.definitions.items():
            # Rules may lead back to themselves, so each is made before its body is known.
            object.__setattr__(self._rules[name], "options", (self._define(name, definition),))
        self.start = Concat((self._gap, self._named("start")))

    @property
    def may_force_without_end(self) -> bool:
        """Whether a terminal may repeat one fixed text, as in `/a+/ "a"`, where the lexer never gets out."""
        is_fixed: dict[Regex, bool] = {}
        stack = list(self.terminals)
        while stack:
            if (node := stack.pop()) in is_fixed:
                continue
            if unseen := [part for part in parts_of(node) if part not in is_fixed]:
                stack += [node, *unseen]
                continue
            is_fixed[node] = all(is_fixed[part] for part in parts_of(node)) and not (
                isinstance(node, Chars) and node.ranges and node.ranges[0][0] < node.ranges[-1][1]
            )
            is_endless = isinstance(node, Repeat) and (node.high is None or node.high > MAX_SHORTEST)
            if node is _UNKNOWN or (is_endless and is_fixed[node]):
                return True
        return False

    def _import(self, names: list[str], *, is_renamed: bool) -> None:
        for name, original in zip(names[-1:] if is_renamed else names, names, strict=False):
            if original in _COMMON:
                self._rules[name] = Either((self._pattern(_COMMON[original]),))

    def _define(self, name: str, definition: Definition) -> Regex:
        options = definition.options
        if not {"lazy", "stop", "suffix", "max_tokens", "temperature"}.intersection(options):
            return self._body(definition.body, in_terminal=is_terminal(name))
        parts = [self._body(definition.body, in_terminal=True)]
        for index, option in enumerate(options):
            if option in ("stop", "suffix") and options[index + 1] == "=":
                ending = self._body(options[index + 2 : index + 3], in_terminal=True)
                parts.append(ending if option == "suffix" else Repeat(ending, 0, 1))
        # A count of tokens may cut the terminal short.
        return self._lexed(_UNKNOWN if "max_tokens" in options else Concat(tuple(parts)))

    def _body(self, tokens: list[str], *, in_terminal: bool) -> Regex:
        try:
            body = self._either(rest := deque([*tokens, ""]), in_terminal)
            if rest[0]:
                raise _Unreadable
        except (_Unreadable, ValueError, IndexError, RecursionError):
            self.terminals.append(body := _UNKNOWN)
        return body

    def _either(self, tokens: deque[str], in_terminal: bool) -> Regex:
        options: list[list[Regex]] = [[]]
        while tokens[0] not in ("", ")", "]"):
            if tokens[0] == "|":
                tokens.popleft()
                options.append([])
            else:
                options[-1].append(_repeated(self._atom(tokens, in_terminal), tokens))
        whole = [parts[0] if len(parts) == 1 else Concat(tuple(parts)) for parts in options]
        return whole[0] if len(whole) == 1 else Either(tuple(whole))

    def _atom(self, tokens: deque[str], in_terminal: bool) -> Regex:
        token = tokens.popleft()
        if token in ("(", "["):
            group = self._either(tokens, in_terminal)
            tokens.popleft()
            return group if token == "(" else Repeat(group, 0, 1)
        if name := name_in(token):
            if not is_terminal(name):
                return self._named(name)
            terminal = self._named(name)
        elif tokens[0] == "..":
            tokens.popleft()
            terminal = Chars(((ord(json.loads(token)), ord(json.loads(tokens.popleft()))),))
        elif token[0] in '"/':
            terminal = self._literal(token)
        elif token.startswith(("%json", "%int_ranges")):
            return Concat((Repeat(_UNKNOWN.body, 0, None), self._gap))
        else:
            raise _Unreadable
        return terminal if in_terminal else self._lexed(terminal)

    def _named(self, name: str) -> Regex:
        return self._rules.get(name, _UNKNOWN)

    def _lexed(self, terminal: Regex) -> Regex:
        self.terminals.append(terminal)
        return terminal if self._gap is EMPTY else Concat((terminal, self._gap))

    def _literal_token(self, token: str) -> Regex:
        text, _, flags = token[1:].rpartition(token[0])
        if token[0] == "/":
            return self._pattern(f"(?{flags}){text}" if flags else text)
        text = json.loads(f'"{text}"')
        return self._pattern(f"(?i){re.escape(text)}") if flags else Concat(tuple(map(self._character, text)))

    def _pattern(self, source: str) -> Regex:
        self.uses_unicode_tables |= bool(_UNICODE_TABLES.search(source))
        if self._steps > MAX_PATTERN_STEPS or _SPACED.search(source):
            return _UNKNOWN
        try:
            pattern = parse_pattern(source, search=False, dialect="rust")
        except ValueError:
            self._steps += MAX_PATTERN_STEPS // 20
            return _UNKNOWN
        self._steps += pattern.cost
        return pattern.required[0] if pattern.exact else _UNKNOWN


def _repeated(atom: Regex, tokens: deque[str]) -> Regex:
    """With any `?`, `*`, `+`, `~2..3` or `{2,3}` that comes next."""
    if tokens[0] in _TIMES:
        return Repeat(atom, *_TIMES[tokens.popleft()])
    if tokens[0] == "~":
        tokens.popleft()
        low = high = int(tokens.popleft())
        if tokens[0] == "..":
            tokens.popleft()
            high = int(tokens.popleft())
        return Repeat(atom, low, high)
    if tokens[0] == "{":
        counts = "".join(iter(tokens.popleft, "}"))[1:].split(",")
        return Repeat(atom, int(counts[0] or 0), int(counts[-1]) if counts[-1] else None)
    return atom
