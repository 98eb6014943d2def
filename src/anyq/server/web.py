"""Requests and replies as JSON."""

import asyncio
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

import msgspec
from litestar import Request, Response
from litestar.connection import ASGIConnection
from litestar.handlers import BaseRouteHandler
from litestar.params import HeaderParameter, QueryParameter

from anyq.errors import InputError
from anyq.server.paging import MAX_LIMIT
from anyq.server.signin.person import Person
from anyq.server.slicing import sliced
from anyq.store import json_text

BODY_S = 120
DETAIL = "anyq.audit"  # In a request's scope: what its route or its failure adds to the audit log.

Body = TypeVar("Body")
AnyRequest = Request[Person, Any, Any]
Reply = Response[bytes]
Seconds = Annotated[float, QueryParameter(ge=0, le=3600, description="The longest that the answer may wait.")]
OfOthers = Annotated[bool, QueryParameter(description="Also those of other users that you oversee.")]
Ids = Annotated[list[int] | None, QueryParameter(max_items=MAX_LIMIT, description="Only the jobs with these ids.")]


def reply(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Reply:
    return Response(json_text.encode(content), status_code=status, media_type="application/json", headers=headers)


async def long_reply(items: Iterable[object]) -> Reply:
    """A list, whose items are made and encoded in slices."""
    pieces = [json_text.encode(each) async for each in sliced(items)]
    return Response(b"[%b]" % b", ".join(pieces), media_type="application/json")


async def body(request: AnyRequest, kind: type[Body]) -> Body:
    try:
        async with asyncio.timeout(BODY_S):
            stated = json_text.decode(await request.body())
        _refuse_unknown_fields(stated, understood := msgspec.convert(stated, kind), "$")
        return understood
    except TimeoutError as error:
        raise InputError(f"the request has not arrived within {BODY_S} s") from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"the request is malformed: {error}") from error


def _refuse_unknown_fields(stated: Any, understood: Any, path: str) -> None:
    """msgspec drops them, and so a misspelt requirement would be ignored."""
    if isinstance(understood, msgspec.Struct):
        understood = msgspec.structs.asdict(understood)
    if isinstance(understood, dict) and stated != understood:
        for name, value in stated.items():
            if name not in understood:
                raise ValueError(f"there is no field {name!a} - at `{path}`")
            _refuse_unknown_fields(value, understood[name], f"{path}.{name}")
    elif isinstance(understood, list) and stated != understood:
        for number, pair in enumerate(zip(stated, understood, strict=True)):
            _refuse_unknown_fields(*pair, f"{path}[{number}]")


async def check_parameters(connection: ASGIConnection[Any, Any, Any, Any], handler: BaseRouteHandler) -> None:
    """Litestar would drop these, and so a slip in `task` would cancel the whole job."""
    if handler.opt.get("is_public") or not connection.query_params:
        return
    fields = handler.parsed_fn_signature.parameters
    known = {name for name, field in fields.items() if not isinstance(field.kwarg_definition, HeaderParameter)}
    known -= {"request", *connection.path_params}
    for name, values in connection.query_params.dict().items():
        if name not in known:
            raise InputError(f"there is no parameter {name!a}; this route takes {', '.join(sorted(known)) or 'none'}")
        if len(values) > 1 and not fields[name].is_non_string_sequence:
            raise InputError(f"the parameter {name} is given more than once")
        if values[0].lower() == "null" and fields[name].is_optional and str not in fields[name].args:
            raise InputError(f"the parameter {name} is wrong: it cannot be null")


def note(request: AnyRequest, **detail: object) -> None:
    scope: Any = request.scope
    scope[DETAIL] = scope.get(DETAIL, {}) | detail
