"""What the package says. With no logging set up, Python writes warnings to stderr."""

import logging

_log = logging.getLogger("gpulease")


def printable(text: str) -> str:
    """Names come from other users, and must not steer a terminal."""
    return "".join(char for char in text if char.isprintable() or char == "\n")


def say(text: str, hint: str = "") -> None:
    _log.warning("gpulease: %s", printable(f"{text}\n  hint: {hint}" if hint else text))
