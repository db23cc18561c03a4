"""From a schema to a constraint on tokens, and from tokens to valid, typed answers. Knows no model.

A JSON Schema goes `document` -> `clauses` -> `reader` -> `shapes`. From the shapes, `lark` writes the
grammar, `columns` the Arrow types, `description` the words for the model, and `closing` the end of an
answer that ran out of tokens. `constraint` walks one answer through any grammar.
"""

from batchgen.grammar.answer import Answer
from batchgen.grammar.answer_format import AnswerFormat
from batchgen.grammar.constraint import AnswerGuide, Constraint
from batchgen.grammar.load import load_format
from batchgen.grammar.thinking import Thinking
from batchgen.grammar.vocabulary import Vocabulary

__all__ = ["Answer", "AnswerFormat", "AnswerGuide", "Constraint", "Thinking", "Vocabulary", "load_format"]
