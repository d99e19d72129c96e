"""The errors that Spout raises."""


class SpoutError(Exception):
    """An error whose message is written for the user."""


class RequestError(SpoutError):
    """The request can't be served; `field` names the part at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class ContextLengthError(RequestError):
    """A prompt of `tokens` tokens leaves no room for an answer in a context of `context` tokens."""

    def __init__(self, field: str, problem: str, context: int = 0, tokens: int = 0) -> None:
        """`copy` and `pickle` call this with only the first two, and set the others afterwards."""
        super().__init__(field, problem)
        self.context = context
        self.tokens = tokens


class SetupError(SpoutError):
    """The engine can't start with these settings or weights."""


class EngineError(SpoutError):
    """The engine died, stalled or was closed."""
