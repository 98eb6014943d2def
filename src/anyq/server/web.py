"""Requests and replies as JSON."""

import asyncio
import json
from typing import Any, TypeVar

import msgspec
from litestar import Request, Response

from anyq.errors import InputError
from anyq.server.signin.person import Person

BODY_S = 120
DETAIL = "anyq.audit"  # In a request's scope: what its route or its failure adds to the audit log.

Body = TypeVar("Body")
AnyRequest = Request[Person, Any, Any]
Reply = Response[bytes]


def reply(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Reply:
    """The standard library's JSON, here and in `body`, carries file names and variables that are not UTF-8."""
    return Response(json.dumps(content).encode(), status_code=status, media_type="application/json", headers=headers)


async def body(request: AnyRequest, kind: type[Body]) -> Body:
    try:
        async with asyncio.timeout(BODY_S):
            return msgspec.convert(json.loads(await request.body()), kind)
    except TimeoutError as error:
        raise InputError(f"the request has not arrived within {BODY_S} s") from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"the request is malformed: {error}") from error


def note(request: AnyRequest, **detail: object) -> None:
    scope: Any = request.scope
    scope[DETAIL] = scope.get(DETAIL, {}) | detail
