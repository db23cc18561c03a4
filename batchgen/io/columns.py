"""Finding a column by the name that a person would call it."""

import re
import unicodedata
from collections.abc import Sequence


def match_name(names: Sequence[str], name: str) -> str | None:
    """The one of `names` that `name` means, so that `review_text` finds "Review Text"; else None."""
    if name in names:
        return name
    for simplify in (_caseless, _underscored, loosest_name):
        wanted = simplify(name)
        if wanted and (found := [other for other in names if simplify(other) == wanted]):
            return found[0] if len(found) == 1 else None
    return None


def pair_names(known: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Each of `names`, under the known name that differs from it only in case or spacing, else its own."""
    present = set(names)
    free = [name for name in known if name not in present]
    pairs = {}
    for name in names:
        match = match_name(free, name) if free and name not in known else None
        if match is not None:
            free.remove(match)
        pairs[name if match is None else match] = name
    return pairs


def distinct_names(names: Sequence[str]) -> list[str]:
    """`names`, with a number after each repeat: id, id_2."""
    taken, result = set(names), list[str]()
    for name in names:
        unique, number = name, 1
        while unique in result or (number > 1 and unique in taken):
            number += 1
            unique = f"{name}_{number}"
        result.append(unique)
    return result


def _caseless(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip()


def _underscored(name: str) -> str:
    # A leading underscore marks batchgen's own columns: `status` never means `_status`.
    mark = "_" if name.startswith("_") else ""
    return mark + "_".join(re.findall(r"[^\s_\-./:()\[\]?]+", _caseless(name)))


def loosest_name(name: str) -> str:
    """The same for all the spellings that `match_name` takes for one another."""
    return re.sub(r"(?<=.)_", "", _underscored(name))
