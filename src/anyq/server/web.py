"""Requests and replies as JSON."""

import asyncio
import json
from typing import Annotated, Any, TypeVar

import msgspec
from litestar import Request, Response
from litestar.params import QueryParameter

from anyq.errors import InputError
from anyq.server.paging import MAX_LIMIT
from anyq.server.signin.person import Person

BODY_S = 120
DETAIL = "anyq.audit"  # In a request's scope: what its route or its failure adds to the audit log.

Body = TypeVar("Body")
AnyRequest = Request[Person, Any, Any]
Reply = Response[bytes]
Seconds = Annotated[float, QueryParameter(ge=0, le=3600, description="The longest that the answer may wait.")]
OfOthers = Annotated[bool, QueryParameter(description="Also those of other users that you oversee.")]
Ids = Annotated[list[int] | None, QueryParameter(max_items=MAX_LIMIT, description="Only the jobs with these ids.")]


def reply(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Reply:
    """The standard library's JSON, here and in `body`, carries file names and variables that are not UTF-8."""
    return Response(json.dumps(content).encode(), status_code=status, media_type="application/json", headers=headers)


async def body(request: AnyRequest, kind: type[Body]) -> Body:
    try:
        async with asyncio.timeout(BODY_S):
            stated = json.loads(await request.body())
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


def refuse_unknown_parameters(request: AnyRequest) -> None:
    """For listings, where a misspelt filter would give a wrong answer that looks right."""
    known = request.route_handler.parsed_fn_signature.parameters.keys() - {"request", *request.path_params}
    if unknown := request.query_params.keys() - known:
        raise InputError(f"there is no parameter {min(unknown)!a}; the parameters are {', '.join(sorted(known))}")


def note(request: AnyRequest, **detail: object) -> None:
    scope: Any = request.scope
    scope[DETAIL] = scope.get(DETAIL, {}) | detail
