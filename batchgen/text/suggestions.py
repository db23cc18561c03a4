"""What a person may have meant by a name that is not known."""

import difflib
from collections.abc import Iterable


def suggest(name: str, known: Iterable[str], plural: str) -> str:
    """One sentence: the nearest known name, or else the known ones."""
    by_fold = {other.casefold(): other for other in known}
    if nearest := difflib.get_close_matches(name.casefold(), by_fold, n=1):
        return f"Did you mean `{by_fold[nearest[0]]}`?"
    names = list(by_fold.values())
    return f"The {plural} are: {', '.join(names[:40]) or 'none'}{', ...' if len(names) > 40 else '.'}"
