"""Grammars as people write them: each gives answers that follow it, or is refused."""

import itertools
import random
import re

import pytest

from batchgen.errors import JobError
from batchgen.grammar import load_format
from batchgen.grammar.decoding.byte_search import finishes
from batchgen.grammar.decoding.matchers import byte_matcher
from batchgen.grammar.lark.earley import Parser
from batchgen.grammar.lark.rules import Rules
from batchgen.grammar.lark.syntax import LarkSource
from batchgen.grammar.schema.strings import WorkLimit
from tests.grammar.driver import (
    ask,
    can_write,
    compiled,
    drive,
    follows,
    hostile,
    load,
    prefers,
    small_vocabulary,
    wants,
)

MARKER = r"start: /(.|\n)*Answer: [A-D]/"
LAZY = 'start: thought /[A-D]/\nthought[lazy]: /(.|\\n)*/ "Answer: "'
CALL = 'start: head %json {"type": "object", "required": ["a"]} "</call>"\nhead[lazy]: /(?s:.*)<call>/'
BLOCKS = 'start: block\nblock: "begin" (block | NAME)* "end"\nNAME: /x[0-9]+/\n%ignore " "'
SUMS = """
?start: sum  // a comment
?sum: product -> one
    | sum "+" product -> add
product: atom ("*" atom)~0..3
atom: NUMBER | "(" sum ")" | "pi"i | "a".."c"
%import common.NUMBER
%import common.WS -> SPACE
%ignore SPACE
"""
LIST = r"""
# A list of words.
root ::= "[" (item (", " item)*)? "]"
item ::= [a-z\u00e0-\u00ff]+
       | root
       | "\x21" .
"""


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('start: /a+/ "a"', "aaa", "a"),
        ('start: "a" "bc" | "abd"', "abc", "ab"),
        (MARKER, "It is B.\nAnswer: B", "It is B."),
        ('start: TEXT "Answer: " letter\nTEXT: /(?s:.*)/\n?letter: "A" | "B"', "So Answer: B", "Answer: C"),
        ('start: t %json {"type": "integer"}\nt[lazy]: /(.|\\n)*/ "Answer: "', "So\nAnswer: 12", "Answer: x"),
        (LAZY, "It is B.\nAnswer: B", "Answer: Answer: B"),
        ('start: a "!"\na[suffix="END"]: /.*/', "the END!", "the end!"),
        ('start: a "!"\na[max_tokens=9]: /[a-z ]+/', "the lighthouse!", None),
        (CALL, 'Let me see <call>{"a":1}</call>', "<call>{}</call>"),
        (SUMS, "1.5 + (PI * b)", "1 + (2"),
        (r"start: /[\w&&[^_]]+/ /(?x) a b /", "éab", "_ab"),
        ("start: A\nA: /[a-z]+/ & ~/no/", "note", "no"),
        ('root ::= "yes" | "no"', "no", "maybe"),
        (LIST, "[café, [], !\n]", "[a,b]"),
    ],
)
def test_grammars(grammar, good, bad):
    assert can_write(good, grammar=grammar)
    assert bad is None or load(grammar=grammar).problem(bad)


@pytest.mark.parametrize(
    ("grammar", "prefix", "ending"),
    [
        ('start: "<a>" /[^<]*/ "</a>"', "<a>", "</a>"),
        ('start: e\ne: "<a>" (/[^<]+/ | e)* "</a>"', "<a>x<a>y</", "a></a>"),
        (MARKER, "It is", "Answer: A"),
        (MARKER, "It is B. Answ", "er: A"),
        (LAZY, "It is", "Answer: A"),
        (CALL, "Let me <ca", 'll>{"a":""}</call>'),
        (CALL, '<call>{"a":"b', '"}</call>'),
        (BLOCKS, "begin begin x", "0endend"),
        (SUMS, "((1 +", "a))"),
        ('start: W W\nW: /a+/\n%ignore " "', "aa", " a"),
    ],
)
def test_an_answer_is_closed_with_the_least_that_it_needs(grammar, prefix, ending):
    assert load(grammar=grammar).close(prefix).text == prefix + ending


def test_inline_json_may_need_a_long_ending():
    answers = load(grammar='start: "=" %json {"type": "string", "minLength": 120}')
    assert re.fullmatch('="a.{119,130}"', answers.close('="a').text)


def test_free_text_is_closed_at_the_budget():
    grammar = 'start: "<a>" /[^<]*/ "</a>"'
    assert ask(prefers("x"), compiled(grammar=grammar).min_tokens, grammar=grammar).text == "<a></a>"
    answer = ask(prefers("x"), 30, grammar=MARKER)
    assert answer.status == "truncated" and re.fullmatch("x+Answer: A", answer.text)


def test_a_terminal_that_the_lexer_cannot_leave_is_refused_or_closed():
    with pytest.raises(JobError, match="no terminal also matches what must follow"):
        load(grammar='start: /a+/ "a"\n%ignore /a/')
    answer = ask(wants("(c", prefers("a")), 20, grammar='start: "(" start ")" | "b" | "c" /a+/ "a"')
    assert answer.status == "truncated" and answer.text in ("b", "(b)")


def test_gbnf_is_read_from_a_file_and_named_when_it_is_wrong(tmp_path):
    (tmp_path / "g.gbnf").write_text('root ::= "yes"\n')
    assert load_format(grammar="g.gbnf", base=tmp_path).describe().endswith('GBNF grammar:\nroot ::= "yes"')
    for wrong, message in [
        ("root ::= gone", "'gone' not found"),
        ('root ::= "a', "line 1"),
        ("root ::= [b-a]", ""),
    ]:
        with pytest.raises(JobError, match=f"GBNF.*{message}"):
            load(grammar=wrong)


def test_a_wrong_regular_expression_is_refused_with_its_fault():
    with pytest.raises(JobError, match="look-around"):
        load(grammar="start: /a(?=b)./")


def test_an_answer_is_checked_apart_from_llguidance():
    answers = load(grammar='start: "(" start ")" | "x"')
    answers.lark, answers._matcher = (free := load(grammar="start: /.*/")).lark, free._matcher
    constraint = answers.compile(small_vocabulary(), max_tokens=9)
    assert drive(constraint, wants("((x))")).answer.status == "ok"
    answer = drive(constraint, wants("((x)")).answer
    assert (answer.status, answer.retryable) == ("error", True) and "does not follow" in answer.error


def test_a_text_with_very_many_readings_passes_its_check():
    assert load(grammar='start: start start | "a" | "b"').problem("a" * 120) is None


TERMINALS = ['"a"', '"b"', '"ab"', '"("', '")"', '""', "/a+/", "/[ab]/", "/b*a/", "T", '"A"i', '"a".."b"']


def random_grammar(rng):
    def body(names, depth=2):
        roll = rng.random()
        if depth == 0 or roll < 0.2:
            return rng.choice(names if names and rng.random() < 0.3 else TERMINALS)
        if roll < 0.75:
            return rng.choice([" ", " ", " | "]).join(body(names, depth - 1) for _ in range(2))
        group = rng.choice(["({})", "({})*", "({})+", "[{}]", "({})~1..2", "({}){{2}}", "({}){{1,}}"])
        return group.format(body(names, depth - 1))

    names = ["start", "x", "y"]
    is_recursive = rng.random() < 0.6
    lines = [f"{name}: {body(names if is_recursive else names[n + 1 :])}" for n, name in enumerate(names)]
    return "\n".join([*lines, 'T: "b" /a?/', *['%ignore " "'] * (rng.random() < 0.2)])


TEXTS = ["".join(each) for n in range(4) for each in itertools.product("ab( ", repeat=n)]


def test_any_grammar_gives_answers_that_follow_it_or_is_refused(seeds=range(60)):
    answered = 0
    for seed in seeds:
        grammar = random_grammar(rng := random.Random(seed))
        parser = Parser(Rules(LarkSource.read(grammar)).start)
        try:
            answers = load(grammar=grammar)
        except JobError:
            continue
        matcher = byte_matcher(answers.lark)
        for text in TEXTS:
            by_tree, by_llguidance = parser.accepts(text, WorkLimit()), finishes(matcher, text.encode())
            # Only a grammar that is one terminal is free of the greedy lexer.
            assert by_tree == by_llguidance if "RULE" in answers.lark else by_tree >= by_llguidance, grammar
        constraint = answers.compile(small_vocabulary(), max_tokens=500)
        answer = drive(constraint, hostile(rng), constraint.min_tokens + rng.randint(0, 12)).answer
        if answer.status != "error":
            answered += 1
            assert follows(answers, answer.text), grammar
        else:
            assert "could not go on" in answer.error, grammar
    assert answered > len(seeds) * 0.6


FRAGMENTS = [
    *'()[]{}|*+?~&"/\\:\n #.,<>!-=a1é',
    *[
        '"a"',
        "/a/",
        "..",
        "->",
        "::",
        "::=",
        "x",
        "X",
        "start",
        "%json",
        "%ignore",
        "%import",
        "%regex",
        "{}",
        "[lazy]",
        "[stop=",
        "\\x",
        "\\u00",
        "<[1]>",
    ],
]


def test_any_edit_to_a_grammar_is_read_or_refused(seeds=range(300)):
    accepted = 0
    for seed in seeds:
        rng = random.Random(seed)
        text = rng.choice([SUMS, LIST, LAZY, CALL, BLOCKS])
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(["", *FRAGMENTS]) + text[at + rng.choice([0, 0, 1, 4]) :]
        try:
            answers = load(grammar=text)
        except JobError as error:
            assert str(error).startswith("grammar: "), text
            continue
        accepted += 1
        assert answers.problem(answers.shortest[0].text) is None, text
    assert len(seeds) / 10 < accepted < len(seeds)
