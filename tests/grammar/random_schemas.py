"""Seeded random JSON Schemas that mix every kind of keyword."""

import random

DRAFTS = [
    "http://json-schema.org/draft-04/schema#",
    "http://json-schema.org/draft-06/schema#",
    "http://json-schema.org/draft-07/schema#",
    "https://json-schema.org/draft/2019-09/schema",
    "https://json-schema.org/draft/2020-12/schema",
]
_NAMES = ["a", "b", "ab", "name", "size", "é", 'say "x"', "a/b", ""]
_VALUES = ["saw", "awl", "small", "smaller", "", 'a"b\\', "😴", 0, 1, 12, 120, -2.5, True, False, None]
_VALUES += [[], [1, "a"], {"a": 1}, "<|im_end|>"]
_PATTERNS = [r"^[a-z]+$", r"^\d{3}-\d{2}$", "ab", r"^(a|bc)*d?$", r"\.csv$", r'^["\\]+$', r"^\S+ \w", "^[^a]"]
_PATTERNS += [r"^(?=.*\d)(?!.*x).{3,}$"]
_FORMATS = ["date", "time", "date-time", "email", "uuid", "ipv4", "ipv6", "uri", "hostname", "duration"]


def random_schema(rng: random.Random) -> dict:
    return _Maker(rng).document()


class _Maker:
    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.draft = rng.randrange(len(DRAFTS))

    def document(self) -> dict:
        root = self.object(3) if self.rng.random() < 0.6 else self.any(3)
        children = {"type": "array", "items": {"$ref": "#/definitions/tree"}}
        tree = {"type": "object", "properties": {"v": self.scalar(), "kids": children}, "required": ["v"]}
        return {"$schema": DRAFTS[self.draft], **root, "definitions": {"leaf": self.scalar(), "tree": tree}}

    def some(self, chance: float = 0.3, **keywords: object) -> dict:
        return {name: value for name, value in keywords.items() if self.rng.random() < chance}

    def any(self, depth: int) -> dict:
        makers = [self.object, self.array, self.combination, self.reference]
        return self.rng.choice(makers)(depth) if depth and self.rng.random() < 0.6 else self.scalar()

    def scalar(self) -> dict:
        return self.rng.choice([self.string, self.string, self.number, self.number, self.enum, self.simple])()

    def simple(self) -> dict:
        types = ["boolean", "null", ["boolean", "null"], ["string", "integer"]]
        return self.some(0.9, type=self.rng.choice(types))

    def enum(self) -> dict:
        values = self.rng.sample(_VALUES, self.rng.randint(1, 5))
        return {"const": values[0]} if self.draft and self.rng.random() < 0.2 else {"enum": values}

    def string(self) -> dict:
        rng = self.rng
        if rng.random() < 0.25:
            return {"type": "string", "format": rng.choice(_FORMATS)}
        rules = self.some(
            minLength=rng.randint(0, 6), maxLength=rng.randint(4, 20), pattern=rng.choice(_PATTERNS)
        )
        return {"type": rng.choice(["string", "string", ["string", "null"]]), **rules}

    def number(self) -> dict:
        rng = self.rng
        low = rng.choice([0, 1, -7, 0.25, -1e-3, 99, 2**53 + 1, -(10**12)])
        high = low + rng.choice([1, 3, 10, 1000, 10**9])
        rules = self.some(0.5, minimum=low, maximum=high)
        for name in list(rules):
            if rng.random() < 0.3:
                rules["exclusive" + name.title()] = rules.pop(name) if self.draft else True
        step = self.some(0.2, multipleOf=rng.choice([2, 7, 100, 0.5, 0.25]))
        return {"type": rng.choice(["integer", "number"]), **rules, **step}

    def array(self, depth: int) -> dict:
        rng = self.rng
        schema = {"type": "array", "items": self.any(depth - 1)}
        schema |= self.some(minItems=rng.randint(0, 3), maxItems=rng.randint(2, 5), uniqueItems=True)
        if rng.random() < 0.2:
            first, rest = ("prefixItems", "items") if self.draft == 4 else ("items", "additionalItems")
            schema[rest] = rng.choice([schema["items"], False])
            schema[first] = [self.any(depth - 1) for _ in range(rng.randint(1, 3))]
        return schema | self.some(0.08 * bool(self.draft), contains=self.scalar())

    def object(self, depth: int) -> dict:
        rng = self.rng
        names = rng.sample(_NAMES, rng.choice([0, 1, 2, 2, 3, 4]))
        schema = {"type": "object", "properties": {name: self.any(depth - 1) for name in names}}
        if required := [name for name in names if rng.random() < 0.6]:
            schema["required"] = required
        schema |= self.some(additionalProperties=rng.choice([False, False, True, self.scalar()]))
        schema |= self.some(0.08, minProperties=rng.randint(1, 3), maxProperties=rng.randint(2, 4))
        schema |= self.some(0.08, patternProperties={rng.choice(_PATTERNS): self.scalar()})
        schema |= self.some(0.05 * bool(self.draft), propertyNames={"maxLength": 4})
        if len(names) > 1:
            keyword = "dependentRequired" if self.draft > 2 else "dependencies"
            schema |= self.some(0.1, **{keyword: {names[0]: [names[1]]}})
            schema |= self.some(0.1, oneOf=[{"required": [name]} for name in names[:2]])
            if self.draft > 1 and rng.random() < 0.15:
                schema |= {"if": {"properties": {names[0]: self.scalar()}}, "then": {"required": [names[1]]}}
        return schema

    def combination(self, depth: int) -> dict:
        keyword = self.rng.choice(["anyOf", "anyOf", "oneOf", "oneOf", "allOf", "not"])
        if keyword == "not":
            return {**self.scalar(), "not": self.scalar()}
        if keyword == "allOf":
            make = self.rng.choice([self.string, self.number, lambda: self.object(depth)])
            return {"allOf": [make(), make()]}
        return {keyword: [self.any(depth - 1) for _ in range(self.rng.randint(2, 3))]}

    def reference(self, depth: int) -> dict:
        return {"$ref": self.rng.choice(["#/definitions/leaf", "#/definitions/tree"])}
