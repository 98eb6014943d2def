"""The OpenAPI description, made when it is first asked for.

Litestar describes the parameters. Bodies do not pass through it, so a route's `opt` names their types: `takes` and
`gives` for JSON, or `media` for any other answer.
"""

import asyncio
import functools
import inspect
from collections.abc import Sequence
from typing import Any, TypedDict

import msgspec
from litestar import Litestar, get
from litestar.handlers import HTTPRouteHandler
from litestar.openapi import OpenAPIConfig
from litestar.routes import HTTPRoute
from litestar.types import ControllerRouterHandler

from anyq import __version__
from anyq.agent.recipe import Json
from anyq.server.web import Reply, reply

_REFERENCE = "#/components/schemas/{name}"
_FAILURES = {
    "400": "The request is wrong.",
    "401": "The caller has not signed in.",
    "403": "The caller may not do that.",
    "404": "There is no such thing.",
    "409": "It cannot be done as things stand.",
    "413": "The request is too large.",
    "429": "The caller is too quick; see Retry-After.",
    "503": "Nothing can be stored just now.",
}
_SIGN_IN = {
    "token": {"type": "http", "scheme": "bearer", "description": "From `anyq token create`, or a trusted issuer."},
    "kerberos": {"type": "http", "scheme": "negotiate"},
}


class Failure(TypedDict):
    error: str


def one_of(*types: type) -> msgspec.Meta:
    """For a union of TypedDicts, which msgspec has no schema for. The route's `opt` lists them as `mentions`."""
    return msgspec.Meta(extra_json_schema={"oneOf": [{"$ref": _REFERENCE.format(name=t.__name__)} for t in types]})


def description(handlers: Sequence[ControllerRouterHandler]) -> Json:
    settings = OpenAPIConfig(
        title="anyq",
        version=__version__,
        description="One queue in front of all your computing. On a Unix socket, callers are known by their uid.",
        operation_id_creator=lambda handler, *_: handler.handler_name,
    )
    app = Litestar(handlers, openapi_config=settings, logging_config=None)
    document = app.openapi_schema.to_schema()
    described = [
        (document["paths"][route.path_format][method.lower()], route.path_format, handler)
        for route in app.routes
        if isinstance(route, HTTPRoute)
        for method, (handler, _) in route.route_handler_map.items()
        if handler.resolve_include_in_schema()
    ]
    taken = [handler.opt["takes"] for *_, handler in described if "takes" in handler.opt]
    given = [each for *_, h in described for each in (h.opt.get("gives", Any), *h.opt.get("mentions", ()))]
    types = [Failure, *taken, *given]
    schemas, named = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    schema_of = dict(zip(types, schemas, strict=True))
    _close([schema_of[each] for each in taken], named)
    for operation, path, handler in described:
        _complete(operation, handler, schema_of)
        operation["tags"] = [path.split("/")[1]]
    document["components"] = {
        "schemas": document["components"]["schemas"] | named,
        "responses": {
            status: {"description": words, "content": _json(schema_of[Failure])} for status, words in _FAILURES.items()
        },
        "securitySchemes": _SIGN_IN,
    }
    return document | {"security": [{name: []} for name in _SIGN_IN]}


def _close(schema: object, named: dict[str, Json]) -> None:
    """The server refuses unknown fields in requests. Answers may gain some."""
    if isinstance(schema, dict):
        if "properties" in schema:
            schema["additionalProperties"] = False
        _close(named[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else list(schema.values()), named)
    elif isinstance(schema, list):
        for each in schema:
            _close(each, named)


def _complete(operation: Json, handler: HTTPRouteHandler, schema_of: dict[Any, Json]) -> None:
    opt = handler.opt
    summary, _, rest = " ".join((inspect.getdoc(handler.fn) or "").split()).partition(". ")
    scope = f" It needs the scope `{opt['scope']}`." if opt["scope"] else ""
    operation |= {"summary": summary.removesuffix("."), "description": (rest + scope).strip()}
    if "takes" in opt:
        operation["requestBody"] = {
            "required": not opt.get("is_body_optional"),
            "content": _json(schema_of[opt["takes"]]),
        }
    content = {opt["media"]: {}} if "media" in opt else _json(schema_of[opt.get("gives", Any)])
    operation["responses"] = {
        "200": {"description": "It has succeeded.", "content": content},
        **{status: {"$ref": f"#/components/responses/{status}"} for status in _FAILURES},
    }
    for parameter in operation.get("parameters", ()):  # To leave one out is not to send a null.
        schema = parameter["schema"]
        if len(others := [each for each in schema.pop("oneOf", ()) if each != {"type": "null"}]) == 1:
            parameter["schema"] = others[0] | schema


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def routes(handlers: Sequence[ControllerRouterHandler]) -> list[HTTPRouteHandler]:
    document = functools.cache(lambda: description([*handlers, describe_api]))

    @get("/openapi.json", opt={"scope": "read", "gives": dict[str, Any]})
    async def describe_api() -> Reply:
        """Give this description."""
        return reply(await asyncio.to_thread(document))

    return [describe_api]
