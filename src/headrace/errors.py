"""Errors whose message is one line for the user, naming the cause and the remedy."""


class HeadraceError(Exception):
    """Base of every error Headrace raises on purpose."""


class ModelError(HeadraceError):
    """The model's files are missing, damaged or of an unsupported kind."""


class BudgetError(HeadraceError):
    """The model cannot run within the memory it may use."""


class DeviceError(HeadraceError):
    """The device is missing, unsupported or has failed."""


class RequestError(HeadraceError, ValueError):
    """An option, prompt or sampling parameter is invalid."""


class ContextLengthError(RequestError):
    """A prompt does not fit the context."""


class PromptTooLongError(ContextLengthError):
    """A text has too many tokens. Counting stops early, so `tokens` may be "over 2100"."""

    def __init__(self, tokens: str, limit: int) -> None:
        super().__init__(
            f"The prompt has {tokens} tokens, but the context holds {limit}. Shorten it, or raise "
            "--context, up to the length on which the model was trained."
        )
        self.tokens, self.limit = tokens, limit

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (self.tokens, self.limit)


class InferenceError(HeadraceError):
    """A running request failed: weights could not be read, or its logits were not finite."""
