"""Shows paths and feature names, which can hold anything, as nothing but text."""

from __future__ import annotations


def printable(text: str) -> str:
    """With escapes for what a terminal would act on or hide."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def literal(text: str) -> str:
    """A Python string on one line that equals `text`."""
    return '"' + printable(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
