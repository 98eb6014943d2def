"""Text for a terminal. A job's name, or another user's words, must not move the cursor or start a line."""


def escaped(text: str) -> str:
    """With Python's escapes for what is not printable."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def escaped_message(text: str) -> str:
    """The same, but it keeps the lines and tabs of a message."""
    return text if text.isprintable() else "".join(c if c in "\n\t" else escaped(c) for c in text)


def masked(text: str) -> str:
    """With a `?` for each character that is not printable, so that a column keeps its width."""
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)
