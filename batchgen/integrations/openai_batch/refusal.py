"""Why one line gets no answer."""


class Refusal(Exception):
    """`code` and `param` are as in the API's error object."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
