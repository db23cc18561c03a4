"""JSON fractions that keep every digit, for decimal columns in inputs and answers alike."""


class SpelledFloat(float):
    """A float that remembers its digits. Pass it to the json module as `parse_float`."""

    def __init__(self, text: str) -> None:
        self.text = text
