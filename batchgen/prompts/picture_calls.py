"""Finds and checks the calls of `image()` in a template's tree."""

from collections.abc import Iterator

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from batchgen.errors import BadPicture, JobError
from batchgen.prompts.picture_cells import checked_size

FILTER = "image()"  # no template can spell it

_REPRINTED = (nodes.AssignBlock, nodes.Macro, nodes.CallBlock, nodes.FilterBlock)


class ImageCalls(NodeTransformer):
    """Turns each into a filter, so that a column may be named `image` too."""

    def __init__(self, tree: nodes.Template) -> None:
        self.found: list[nodes.Filter] = []
        if all(macro.name != "image" for macro in tree.find_all(nodes.Macro)):
            self.visit(tree)
        alone = set(map(id, _printed(tree))) if self.found else set()
        if misplaced := [call for call in self.found if id(call) not in alone]:
            raise JobError(
                f"line {misplaced[0].lineno} of the template: a picture is no text, so `image()` must stand "
                "alone, as in {{ image(photo) }}, and not in a filter, `~`, `fields`, `set` or macro."
            )

    def visit_Call(self, call: nodes.Call) -> nodes.Node:
        self.generic_visit(call)
        if call.node != nodes.Name("image", "load"):
            return call
        if len(call.args) != 1 or call.dyn_args or call.dyn_kwargs or {k.key for k in call.kwargs} - {"size"}:
            raise JobError(
                "`image` takes one column, as in {{ image(photo) }} or {{ image(photo, size=512) }}."
            )
        [cell] = call.args
        if isinstance(cell, nodes.Const) and isinstance(cell.value, str) and "." not in cell.value:
            raise JobError(f"`image` takes a column and not its name. Write image(row[{cell.value!r}]).")
        for size in (each.value for each in call.kwargs if isinstance(each.value, nodes.Const)):
            try:
                checked_size(size.value)
            except BadPicture as problem:
                raise JobError(f"{problem}.") from None
        place = {"lineno": call.lineno, "environment": call.environment}
        name = nodes.Const(_name(cell), **place)
        self.found.append(nodes.Filter(cell, FILTER, [name], call.kwargs, None, None, **place))
        return self.found[-1]


def _printed(node: nodes.Node) -> Iterator[nodes.Node]:
    """The expressions whose values go straight into the prompt."""
    if isinstance(node, _REPRINTED) or (isinstance(node, nodes.For) and node.recursive):
        return
    for child in node.iter_child_nodes():
        yield from _branches(child) if isinstance(node, nodes.Output) else _printed(child)


def _branches(value: nodes.Node | None) -> Iterator[nodes.Node]:
    if isinstance(value, nodes.CondExpr):
        yield from (*_branches(value.expr1), *_branches(value.expr2))
    elif value:
        yield value


def _name(cell: nodes.Node) -> str:
    """What an error calls it."""
    if isinstance(cell, nodes.Getattr):
        return cell.attr if cell.node == nodes.Name("row", "load") else _name(cell.node)
    if isinstance(cell, nodes.Getitem) and cell.node == nodes.Name("row", "load"):
        return str(getattr(cell.arg, "value", ""))
    if isinstance(cell, nodes.Name):
        return cell.name
    return next(filter(None, map(_name, cell.iter_child_nodes())), "")
