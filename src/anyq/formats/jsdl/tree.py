"""A JSDL document as elements that know their lines, and whether anything has read them."""

from __future__ import annotations

import re
from xml.parsers.expat import ErrorString

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser, ParseError

from anyq.errors import InputError
from anyq.formats.submission import PLACEHOLDER, malformed, place, require_text, shown, unfilled
from anyq.limits import MAX_SCRIPT_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from anyq.formats.submission import Submission

MAX_DEPTH = 50
# The core and its applications, under either name of their publisher. So is what has no namespace.
_OURS = r"(?i)|http://schemas\.[go]gf\.org/jsdl/[0-9/]+/jsdl(?:-posix|-hpcpa?|-spmd)?/?"


class Element:
    def __init__(self, tag: str, attributes: dict[str, str], where: str, submission: Submission) -> None:
        namespace, _, self.name = tag.lstrip("{").rpartition("}")
        self.key = self.name.lower() if re.fullmatch(_OURS, namespace) else None
        self.attributes = {name.rpartition("}")[2].lower(): value for name, value in attributes.items()}
        self.where, self._submission = where, submission
        self.children: list[Element] = []
        self.pieces: list[str] = []
        self.is_read = False

    @property
    def text(self) -> str:
        text = "".join(self.pieces).strip()
        if text[:1] == "{" and re.fullmatch(PLACEHOLDER, text):
            raise unfilled(self.where, text)
        return text

    def all(self, *names: str) -> list[Element]:
        keys = [name.lower() for name in names]
        found = [child for child in self.children if child.key in keys]
        for child in found:
            child.is_read = True
        return found

    def one(self, *names: str) -> Element | None:
        found = self.all(*names)
        if len(found) > 1:
            raise found[1].error(f"it follows {found[0].name}, which is ambiguous: {self.name} takes only one")
        return found[0] if found else None

    def text_of(self, name: str) -> str:
        child = self.one(name)
        return child.text if child else ""

    def below(self) -> Iterator[Element]:
        for child in self.children:
            yield child
            yield from child.below()

    def unread(self) -> Iterator[Element]:
        for child in self.children:
            yield from child.unread() if child.is_read else [child]

    def error(self, cause: str) -> InputError:
        return malformed(self.where, f"{self.name}: {cause}", "".join(self.pieces))

    def note(self, predicate: str) -> None:
        self._submission.note(self.where, f"{self.name} {predicate}")


class _Builder:
    """The parser's target."""

    def __init__(self, name: str, first_line: int, submission: Submission) -> None:
        self.parser = DefusedXMLParser(target=self, forbid_dtd=True)
        self._expat = self.parser.parser
        self._name, self._first_line, self._submission = name, first_line, submission
        self._open = [Element("document", {}, f"{name}:1", submission)]

    def where(self, line: int | None = None) -> str:
        return f"{self._name}:{self._first_line - 1 + (line or self._expat.CurrentLineNumber)}"

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        element = Element(tag, attributes, self.where(), self._submission)
        if len(self._open) > MAX_DEPTH:
            raise element.error(f"elements nest more than {MAX_DEPTH} deep")
        self._open[-1].children.append(element)
        self._open.append(element)

    def end(self, _: str) -> None:
        self._open.pop()

    def data(self, text: str) -> None:
        self._open[-1].pieces.append(text)

    def close(self) -> Element:
        return self._open[0]


def parse(name: str, text: str, submission: Submission) -> Element:
    """Its one JobDefinition, which a service's message may enclose."""
    require_text(name, text, MAX_SCRIPT_BYTES)
    start = len(text) - len(text.lstrip())
    builder = _Builder(name, text.count("\n", 0, start) + 1, submission)
    try:
        builder.parser.feed(text[start:].encode(errors="surrogateescape"))
        document: Element = builder.parser.close()
    except DefusedXmlException:
        raise InputError(f"{builder.where()}: JSDL has no DOCTYPE or entities, and anyq expands none") from None
    except ParseError as error:
        raise InputError(
            f"{builder.where(error.position[0])}: this is not well-formed XML: {ErrorString(error.code)}"
        ) from None
    except InputError:
        raise
    except (LookupError, ValueError):
        raise InputError(
            f"{place(name, text, start)}: anyq cannot read this encoding; save the file as UTF-8"
        ) from None
    found = [element for element in document.below() if element.key == "jobdefinition"]
    if not found:
        namespace = "http://schemas.ggf.org/jsdl/2005/11/jsdl"
        raise InputError(f"{document.children[0].where}: there is no JobDefinition in the namespace {shown(namespace)}")
    if len(found) > 1:
        raise found[1].error("there are several, which is ambiguous; put each in a file of its own")
    return found[0]
