"""Sorts a step's spans into waves, within which they can all run at once. It runs on the host.

Spans are defined to run in order, but only those that meet at a slot depend on each other: a snapshot that
is taken, used or replaced in the step. A step with none of that is one wave.
"""

import numpy as np
from numpy.typing import NDArray


def in_waves(spans: NDArray[np.int32]) -> NDArray[np.int32]:
    """[S, 4] -> [waves, 1 + most spans, 4]. A wave's first row begins with the number of its spans.

    The longest come first, so that programs which take them in turn have about equal work.
    """
    waves: list[list[list[int]]] = []
    written: dict[int, int] = {}  # for each slot, the last wave that writes it
    read: dict[int, int] = {}
    for span in spans.tolist():
        _, _, source, target = span
        number = 1 + max(written.get(source, -1), written.get(target, -1), read.get(target, -1))
        written[target], read[source] = number, max(number, read.get(source, -1))
        if number == len(waves):
            waves.append([])
        waves[number].append(span)
    table = np.zeros((len(waves), 1 + max(map(len, waves), default=0), 4), np.int32)
    for rows, wave in zip(table, waves, strict=True):
        rows[0, 0], rows[1 : 1 + len(wave)] = len(wave), sorted(wave, key=lambda span: span[0] - span[1])
    return table
