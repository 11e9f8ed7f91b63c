"""The terminal: results go to stdout, notices and errors to stderr."""

import logging
import os
import re

from rich.console import Console

# Markup is off because users' text is full of brackets: [MASK], [/path], :smile:.
output = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
errors = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would otherwise obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            errors.print(f"warning: {printable(record.getMessage())}", style="yellow")
        else:
            errors.print(printable(record.getMessage()))


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def show_log() -> None:
    """Print what the library logs, from one rank, and none of the bars that transformers draws at each save."""
    os.environ.setdefault("TQDM_DISABLE", "1")
    logger = logging.getLogger("mlmkit")
    logger.handlers = [_Notices()]
    logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
    logger.propagate = False
