"""Listings that come a page at a time."""

from collections.abc import Callable, Sequence
from typing import Annotated, Generic, TypedDict, TypeVar

from litestar.params import QueryParameter
from msgspec import Meta

from anyq.server.slicing import sliced

USUAL_LIMIT, MAX_LIMIT = 100, 1000

Item = TypeVar("Item")
Row = TypeVar("Row")

Limit = Annotated[int, QueryParameter(ge=1, le=MAX_LIMIT, description="The most items on the page.")]
_CURSOR = r"^[0-9]{1,18}(\.[0-9]{1,18})?$"
Cursor = Annotated[str | None, QueryParameter(pattern=_CURSOR, description="The `next` of the page before.")]
CursorInBody = Annotated[str, Meta(pattern=_CURSOR)] | None


class Page(TypedDict, Generic[Item]):
    """`next` is the cursor of the following page, and null on the last."""

    items: list[Item]
    next: str | None


def place_of(cursor: str | None) -> tuple[int, int]:
    """The one or two numbers of a cursor. What it lacks is 0."""
    first, _, second = (cursor or "0").partition(".")
    return int(first), int(second or 0)


async def page(
    rows: Sequence[Row], limit: int, view: Callable[[Row], Item], cursor: Callable[[Row], object]
) -> Page[Item]:
    """`rows` has one more than `limit` if there is another page, which then begins with that row."""
    items = [view(each) async for each in sliced(rows[:limit])]
    return {"items": items, "next": str(cursor(rows[limit])) if len(rows) > limit else None}
