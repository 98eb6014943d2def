"""Writing ClassAd text, without the ClassAd library, which the client must not load."""


def quote(text: str) -> str:
    """A ClassAd string literal."""
    escaped = (c if c >= " " else f"\\{ord(c):03o}" for c in text.replace("\\", "\\\\").replace('"', '\\"'))
    return f'"{"".join(escaped)}"'
