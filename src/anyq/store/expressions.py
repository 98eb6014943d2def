"""The expressions that SQLite and PostgreSQL spell differently. Paths into JSON are ours, never a user's."""

from typing import Any

from sqlalchemy import ColumnElement, Double, Integer, Select, Text, literal_column, select
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement


class _Spelled(FunctionElement[Any]):
    inherit_cache = True
    sqlite: str
    postgresql: str


@compiles(_Spelled)
def _spell(element: _Spelled, compiler: SQLCompiler, **options: Any) -> str:
    spelling: str = getattr(element, compiler.dialect.name)
    return spelling.format(*(compiler.process(each, **options) for each in element.clauses))


# PostgreSQL reads no part of a document that has an escaped NUL anywhere. Escaped backslashes go first.
_JSON = r"replace(replace({0}::text, E'\\\\', E'\\u005c'), E'\\u0000', E'\\ufffd')::jsonb"
_FOUND = f"jsonb_path_query_first({_JSON}, {{1}})"


class Position(_Spelled):
    """Of the second text in the first, from 1; or 0."""

    inherit_cache, type = True, Integer()
    sqlite, postgresql = "instr({0}, {1})", "strpos({0}, {1})"


class Joined(_Spelled):
    """The values of all rows, with commas between them, in no promised order."""

    inherit_cache, type = True, Text()
    sqlite, postgresql = "group_concat({0}, ',')", "string_agg({0}::text, ',')"


class _TextAt(_Spelled):
    inherit_cache, type = True, Text()
    sqlite, postgresql = "json_extract({0}, {1})", f"({_FOUND} #>> '{{{{}}}}')"


class _NumberAt(_Spelled):
    inherit_cache, type = True, Double()
    sqlite, postgresql = _TextAt.sqlite, f"{_TextAt.postgresql}::float8"


class _Each(_Spelled):
    inherit_cache, name = True, "each"
    sqlite = "json_each({0}, {1})"
    postgresql = f"jsonb_array_elements_text(jsonb_path_query_array({_JSON}, ({{1}} || {{2}})::jsonpath))"


def _literal(path: str) -> ColumnElement[str]:
    return literal_column(f"'{path}'")


def text_at(document: ColumnElement[Any], path: str) -> ColumnElement[Any]:
    return _TextAt(document, _literal(path))


def number_at(document: ColumnElement[Any], path: str) -> ColumnElement[Any]:
    return _NumberAt(document, _literal(path))


def members(document: ColumnElement[Any], path: str, is_array: bool, inner: str | None = None) -> Select[Any]:
    """Over all rows: the values of the array or object at `path`, or what each has at `inner`."""
    each = _Each(document, _literal(path), _literal("[*]" if is_array else ".*"))
    found = each.table_valued("value", joins_implicitly=True)
    return select(text_at(found.c.value, inner) if inner else found.c.value).select_from(document.table, found)
