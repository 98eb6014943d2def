"""Puts the HTTP routes together, behind the guard, and turns failures into answers."""

from typing import Any

from litestar import Litestar
from litestar.connection import ASGIConnection
from litestar.exceptions import HTTPException, ValidationException
from litestar.handlers import BaseRouteHandler

from anyq.errors import AnyqError, ForbiddenError, SignInError, TooManyRequestsError
from anyq.limits import MAX_REQUEST_BYTES
from anyq.matching.matcher import ExpressionTooCostly
from anyq.server import (
    availability_routes,
    bulk_routes,
    condor_queue,
    event_routes,
    imitated,
    job_routes,
    lease_routes,
    metrics,
    openapi,
    page,
    site_routes,
    switchboard,
    upkeep,
)
from anyq.server.audit import Audited, AuditLog
from anyq.server.desk import Desk
from anyq.server.engine import Engine, TryAgainError, log
from anyq.server.feed import Feed
from anyq.server.guard import BURST_S, Guard
from anyq.server.leases import Leases
from anyq.server.loops import forever
from anyq.server.peers import routes as peer_routes
from anyq.server.peers.reception import Reception
from anyq.server.residence import Residence
from anyq.server.site import Site
from anyq.server.views import Views
from anyq.server.web import AnyRequest, Reply, check_parameters, note, reply


class _Application(Litestar):
    @staticmethod
    def _get_default_plugins(plugins: list[Any]) -> list[Any]:
        """Ours need none, and they would import Pydantic at each start wherever it happens to be installed."""
        return plugins


def create(engine: Engine, site: Site) -> Any:
    desk, guard, audit = Desk(engine, site), Guard(site), AuditLog(engine.paths.audit)
    views, leases, residence = Views(engine, site, desk), Leases(desk), Residence(desk)
    site.loops += [forever("the server's own job", residence.keep), forever("credentials", desk.keeper.keep)]

    def failure(request: AnyRequest, error: Exception) -> Reply:
        if isinstance(error, ExpressionTooCostly) and engine.is_shared:
            guard.penalise(request.user.user, 2 * BURST_S)
        if isinstance(error, AnyqError):
            headers = {"Retry-After": "1"} if isinstance(error, TooManyRequestsError | TryAgainError) else {}
            if isinstance(error, SignInError):
                headers["WWW-Authenticate"] = ", ".join(site.signin.challenges())
            if isinstance(error, SignInError | ForbiddenError) or request.method != "GET":
                note(request, error=str(error))
            return reply({"error": str(error)}, error.http_status, headers)
        if isinstance(error, HTTPException):
            return reply({"error": _cause(error)}, error.status_code, error.headers)
        log.error("%s failed", request.url.path, exc_info=error)
        return reply({"error": f"the server met an internal error ({error!r}); see {engine.paths.log}"}, 500)

    async def fetch_job(connection: ASGIConnection[Any, Any, Any, Any], _: BaseRouteHandler) -> None:
        if "job" in connection.path_params:
            await engine.fetch([connection.path_params["job"]])

    handlers = [
        *job_routes.routes(desk, views),
        *bulk_routes.routes(desk),
        *site_routes.routes(desk, views, residence),
        *lease_routes.routes(leases),
        *availability_routes.routes(desk),
        *peer_routes.routes(Reception(desk, guard, audit)),
        *imitated.routes(engine, site, desk),
        *condor_queue.routes(engine, site),
        *switchboard.routes(desk),
        *event_routes.routes(Feed(engine, leases.events), guard),
        *metrics.routes(site),
        *page.routes(engine, site),
        *site.signin.routes(),
        *upkeep.routes(engine, site),
    ]
    app = _Application(
        [*handlers, *openapi.routes(handlers)],
        guards=[guard.check, check_parameters, *([fetch_job] if engine.store.backend.is_remote else [])],
        exception_handlers={Exception: failure},
        request_max_body_size=MAX_REQUEST_BYTES,
        openapi_config=None,
        logging_config=None,
    )
    return Audited(app, guard, audit) if engine.is_shared else app


def _cause(error: HTTPException) -> str:
    if isinstance(error, ValidationException) and isinstance(error.extra, list):
        return "; ".join(f"the parameter {each.get('key')} is wrong: {each['message']}" for each in error.extra)
    return error.detail
