"""The job's Jinja templates, in a sandbox."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jinja2
import pyarrow as pa
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from batchgen.errors import JobError
from batchgen.io.columns import match_name
from batchgen.prompts.cells import NULL, for_template, printed, to_json
from batchgen.prompts.ordering import Part
from batchgen.prompts.picture_calls import FILTER, ImageCalls
from batchgen.prompts.picture_cells import PictureReader, Shown
from batchgen.text.suggestions import suggest

# From the lines of one `fields()`, as written, to their labels in the order to show them.
Arrange = Callable[[Sequence[Part]], Sequence[str]]


class _Environment(ImmutableSandboxedEnvironment):
    def __init__(self, pictures: PictureReader | None = None) -> None:
        super().__init__(undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_printed)

        @jinja2.pass_context  # so that Jinja never reads a picture while it compiles
        def image(_: object, cell: object, column: str, size: object = None) -> Shown:
            if pictures is None:
                raise JobError("`image()` cannot be used here.")
            return pictures(str(cell) if isinstance(cell, jinja2.Undefined) else cell, column, size)

        self.filters[FILTER] = image
        self.filters |= {"tojson": to_json, "default": _default, "d": _default}
        self.tests["none"] = lambda value: value is None or value is NULL

    def getattr(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, dict) and attribute in obj:  # a field called `items` is not the method
            return obj[attribute]
        return NULL if obj is NULL and not hasattr(obj, attribute) else super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        return NULL if obj is NULL else super().getitem(obj, argument)


def _printed(value: object) -> str:
    return value.markers if isinstance(value, Shown) else printed(value)


def _default(value: object, default_value: object = "", boolean: bool = False) -> object:
    missing = value is NULL or isinstance(value, jinja2.Undefined) or (boolean and not value)
    return default_value if missing else value


class RowTemplate:
    """A template whose variables have been matched to a table's columns."""

    def __init__(
        self,
        source: str,
        table: pa.Schema,
        params: Mapping[str, Any],
        answer_schema: object,
        mark: Callable[[str], str],
        arrange: Arrange,
        pictures: PictureReader | None = None,
    ) -> None:
        """`mark` is applied to the template's own text, as opposed to what its variables bring in."""
        environment = _Environment(pictures)
        tree = _parse(environment, source)
        images = ImageCalls(tree).found
        calls = _FieldsCalls()
        calls.visit(tree)
        names = _variables(tree)
        self._constants: dict[str, Any] = {}
        self.inserted: dict[str, str] = {}
        """The parameters and the schema, as far as the template reads them, as JSON."""
        self._variables: dict[str, str] = {}  # variable -> column
        self._row_keys: dict[str, str] | None = None  # key of `row` -> column

        for name in sorted(names):
            keys, only_keys = _keys_of(tree, name)
            if name == "row" and (keys or name not in table.names):
                whole = {} if only_keys else {column: column for column in table.names}
                self._row_keys = whole | {key: find_column(table, key) for key in keys}
            elif name == "params" and (params or name not in table.names):
                _check_params(keys, params)
                self._constants[name] = for_template(params)
                self.inserted[name] = to_json({k: params[k] for k in sorted(keys if only_keys else params)})
            elif name == "schema" and name not in table.names:
                self._constants[name] = for_template(answer_schema)
                self.inserted[name] = to_json(answer_schema)
            else:
                self._variables[name] = column = find_column(table, name)
                _check_fields(table.field(column), keys)
        self.columns = tuple(dict.fromkeys([*self._variables.values(), *(self._row_keys or {}).values()]))

        if not self.columns and (braced := set(re.findall(r"\{(\w+)\}", source)) & set(table.names)):
            raise JobError(f"a column needs two braces, as in {{{{ {min(braced)} }}}}.")
        self.orders: list[list[str]] = []
        """The labels of each `fields()`, as shown."""
        for text, lines in calls.found:
            parts = [Part(label, tuple(dict.fromkeys(self._columns_in(lines[label])))) for label in lines]
            self.orders.append(list(arrange(parts)))
            text.nodes = _labelled({label: lines[label] for label in self.orders[-1]})
        outputs = [node for output in tree.find_all(nodes.Output) for node in output.nodes]
        self.printed = tuple(dict.fromkeys(column for node in outputs for column in self._columns_in(node)))
        """The columns, in the order in which they reach the prompt."""
        self.shows_pictures = bool(images)
        loops = [loop.iter for loop in tree.find_all(nodes.For) if _has_image(loop)]
        self.pictured = {column for node in (*images, *loops) for column in self._columns_in(node)}
        """The columns that hold or name its pictures."""
        last = max(
            (n for n, node in enumerate(outputs) if not isinstance(node, nodes.TemplateData)), default=-1
        )
        self.ending = "".join(
            node.data for node in outputs[last + 1 :] if isinstance(node, nodes.TemplateData)
        )
        """The fixed text after the last expression."""
        for literal in tree.find_all(nodes.TemplateData):
            literal.data = mark(literal.data)
        self._template = _compile(environment, tree)

    def render(self, row: Mapping[str, Any]) -> str:
        """`row` has at least `columns`. Raises whatever the template's own expressions raise."""
        variables = {name: for_template(row[column], column) for name, column in self._variables.items()}
        if self._row_keys is not None:
            variables["row"] = for_template(
                {key: for_template(row[c], c) for key, c in self._row_keys.items()}
            )
        return self._template.render(variables | self._constants)

    def _columns_in(self, node: nodes.Node) -> Iterator[str]:
        if isinstance(node, nodes.Name) and node.name in self._variables:
            yield self._variables[node.name]
        elif isinstance(node, nodes.Getattr | nodes.Getitem) and node.node == nodes.Name("row", "load"):
            key = _key_of(node)
            yield from [self._row_keys[key]] if self._row_keys and key in self._row_keys else []
        else:
            for child in node.iter_child_nodes():
                yield from self._columns_in(child)


class _FieldsCalls(NodeTransformer):
    """Turns each `fields(...)` into a concatenation, so that its order costs nothing for each row."""

    def __init__(self) -> None:
        self.found: list[tuple[nodes.Concat, dict[str, nodes.Expr]]] = []

    def visit_Call(self, call: nodes.Call) -> nodes.Node:
        self.generic_visit(call)
        if call.node != nodes.Name("fields", "load"):
            return call
        if call.dyn_args or call.dyn_kwargs or not (call.args or call.kwargs):
            raise JobError("`fields` takes a list of columns, as in {{ fields(passage, question) }}.")
        lines: dict[str, nodes.Expr] = {}
        for label, value in [*((_label(a), a) for a in call.args), *((k.key, k.value) for k in call.kwargs)]:
            if lines.setdefault(label, value) is not value:
                raise JobError(f"`fields` has two lines labelled `{label}`. Relabel one: fields(a, Other=b).")
        text = nodes.Concat(_labelled(lines), lineno=call.lineno, environment=call.environment)
        self.found.append((text, lines))
        return text


def _label(value: nodes.Node) -> str:
    if isinstance(value, nodes.Name):
        return value.name
    if isinstance(value, nodes.Filter) and value.node is not None:
        return _label(value.node)
    if isinstance(value, nodes.Const):
        raise JobError(f"`fields` takes columns and not their names. Write row[{value.value!r}].")
    if isinstance(value, nodes.Getattr | nodes.Getitem):
        return _key_of(value) or _label(value.node)
    raise JobError("an expression in `fields` needs a label, as in fields(title, Total=price * count).")


def _labelled(lines: Mapping[str, nodes.Expr]) -> list[nodes.Expr]:
    pieces: list[nodes.Expr] = []
    for label, value in lines.items():
        start = "\n" if pieces else ""
        pieces += [
            nodes.Const(f"{start}{label}: ", lineno=value.lineno, environment=value.environment),
            value,
        ]
    return pieces


def render_params(source: str, params: Mapping[str, Any]) -> str:
    """Fill `{{ params.X }}` into a path."""
    if "{{" not in source and "{%" not in source:
        return source
    environment = _Environment()
    tree = _parse(environment, source)
    if others := _variables(tree) - {"params"}:
        raise JobError(f"only parameters can be used here. Write {{{{ params.{min(others)} }}}}.")
    _check_params(_keys_of(tree, "params")[0], params)
    template = _compile(environment, tree)
    try:
        return template.render(params=for_template(params))
    except Exception as error:
        raise JobError(f"cannot fill in `{source}`: {error}.") from error


def template_variables(source: str) -> list[str]:
    """The columns that a template asks for by name, for a caller that has no table to match them with."""
    tree = _parse(_Environment(), source)
    ImageCalls(tree)
    names, keys = _variables(tree), _keys_of(tree, "row")[0]
    used = dict.fromkeys(node.name for node in tree.find_all(nodes.Name) if node.name in names)
    special = {"params", "schema", *(["row"] if keys else [])}
    return list(dict.fromkeys([*(name for name in used if name not in special), *keys]))


def calls_image(source: str | None) -> bool:
    if not source or "image" not in source:
        return False
    try:
        return bool(ImageCalls(_parse(_Environment(), source)).found)
    except JobError:  # binding the template reports it, with its place
        return False


def _has_image(node: nodes.Node) -> bool:
    return any(each.name == FILTER for each in node.find_all(nodes.Filter))


def find_column(table: pa.Schema, name: str) -> str:
    column = match_name(table.names, name)
    if column is None:
        raise JobError(f"the input has no column `{name}`. {suggest(name, table.names, 'columns')}")
    return column


def _parse(environment: _Environment, source: str) -> nodes.Template:
    try:
        return environment.parse(source)
    except jinja2.TemplateSyntaxError as error:
        spaced = re.search(r"\{\{\s*(\w+(?: \w+)+)\s*\}\}", source)
        hint = f" A column with spaces in its name is {{{{ row['{spaced[1]}'] }}}}." if spaced else ""
        raise JobError(
            f"line {error.lineno} of the template: {str(error.message).rstrip('.')}.{hint}"
        ) from error


def _variables(tree: nodes.Template) -> set[str]:
    """The free variables. A column may be named `range`, so Jinja's globals count unless called."""
    assert tree.environment is not None
    try:
        names = meta.find_undeclared_variables(tree)
    except jinja2.TemplateSyntaxError as error:
        raise JobError(f"line {error.lineno} of the template: {error.message}") from error
    called = {call.node.name for call in tree.find_all(nodes.Call) if isinstance(call.node, nodes.Name)}
    stored = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
    used = {name.name for name in tree.find_all(nodes.Name)}
    return (names - (called & {"fields"})) | ((used & set(tree.environment.globals)) - called - stored)


def _compile(environment: _Environment, tree: nodes.Template) -> jinja2.Template:
    if any(tree.find_all((nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends))):
        raise JobError("a template cannot include other files. Put the text in the job.")
    if private := [node.attr for node in tree.find_all(nodes.Getattr) if node.attr.startswith("__")]:
        raise JobError(f"the template's sandbox does not allow `{private[0]}`.")
    return environment.from_string(tree)


def _keys_of(tree: nodes.Template, name: str) -> tuple[list[str], bool]:
    """The constant keys looked up on a variable, and whether it is used in no other way."""
    methods = [call.node for call in tree.find_all(nodes.Call)]
    keys = []
    for node in tree.find_all((nodes.Getattr, nodes.Getitem)):
        assert isinstance(node, nodes.Getattr | nodes.Getitem)
        if not (isinstance(node.node, nodes.Name) and node.node.name == name) or node in methods:
            continue
        if (key := _key_of(node)) is not None:
            keys.append(key)
    return keys, len(keys) == sum(node.name == name for node in tree.find_all(nodes.Name))


def _key_of(node: nodes.Getattr | nodes.Getitem) -> str | None:
    if isinstance(node, nodes.Getattr):
        return node.attr
    return node.arg.value if isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str) else None


def _check_params(keys: list[str], params: Mapping[str, Any]) -> None:
    for key in keys:
        if params.get(key) is None:
            raise JobError(
                f"the parameter `{key}` has no value. Pass --param {key}=VALUE, or add it to `params`."
            )


def _check_fields(column: pa.Field, keys: list[str]) -> None:
    if pa.types.is_struct(column.type):
        fields = [field.name for field in column.type]
        if unknown := [key for key in keys if key not in fields]:
            hint = suggest(unknown[0], fields, "fields")
            raise JobError(f"the column `{column.name}` has no field `{unknown[0]}`. {hint}")
