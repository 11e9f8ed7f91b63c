"""The one exception that mlmkit raises for what a user can put right."""


class MlmkitError(ValueError):
    """Bad input or a failed check. The message names the cause and, where there is one, the way out."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
