"""From a schema to a constraint on tokens, and from tokens to valid, typed answers. Knows no model."""

from batchgen.grammar.answer import Answer
from batchgen.grammar.answer_format import AnswerFormat
from batchgen.grammar.decoding.constraint import Constraint
from batchgen.grammar.decoding.guide import AnswerGuide
from batchgen.grammar.decoding.thinking import Thinking
from batchgen.grammar.decoding.vocabulary import Vocabulary
from batchgen.grammar.load import load_format

__all__ = ["Answer", "AnswerFormat", "AnswerGuide", "Constraint", "Thinking", "Vocabulary", "load_format"]
