"""A shared server's record of who changed what, and of what was refused: one JSON object a line."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from litestar.datastructures import Headers

from anyq.server.engine import log
from anyq.server.guard import BY_SOCKET, Guard
from anyq.server.web import DETAIL

MAX_TEXT_CHARS = 500
_GIVING_SECRETS = ("/invitations", "/tokens", "/server/backups", "/switchboards", "/peers/invitations")
_ONLY_ASKING = ("/plans", "/imitated/jobs", "/imitated/clusters")
_NOT_RECORDED = b'{"error": "the audit log cannot be written, so nothing secret is given out"}'
_REFUSED, _TOO_OFTEN = (401, 403), 429


class AuditLog:
    def __init__(self, path: str) -> None:
        self.path, self._lost = path, 0

    def write(self, record: Mapping[str, object]) -> bool:
        """False if it could not be written."""
        cut = {name: each[:MAX_TEXT_CHARS] if isinstance(each, str) else each for name, each in record.items()}
        line = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), **cut}
        try:  # Opened each time, so that it may be rotated.
            with open(self.path, "a") as file:
                lost = {"lines_lost_before": self._lost} if self._lost else {}
                file.write("\n" * bool(lost) + json.dumps(line | lost) + "\n")  # The last may be torn.
        except OSError as error:
            self._lost += 1
            log.error("cannot write to %s: %s", self.path, error.strerror)
            return False
        self._lost = 0
        return True


class Audited:
    """An ASGI application, around another."""

    def __init__(self, app: Any, guard: Guard, audit: AuditLog) -> None:
        self.app, self.guard, self.audit = app, guard, audit

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        is_withheld = False

        async def noting(message: dict[str, Any]) -> None:
            nonlocal is_withheld
            if message["type"] == "http.response.start" and not self._note(scope, path, message["status"]):
                is_withheld = message["status"] < 400 and path.startswith(_GIVING_SECRETS)
                if is_withheld:
                    length = [(b"content-length", b"%d" % len(_NOT_RECORDED))]
                    await send({"type": "http.response.start", "status": 503, "headers": length})
                    await send({"type": "http.response.body", "body": _NOT_RECORDED})
            if not is_withheld:
                await send(message)

        path = scope["path"]
        try:
            await self.app(scope, receive, noting)
        finally:
            if person := scope.get("user"):
                self.guard.leave(person.user, Headers.from_scope(scope))  # type: ignore[arg-type]

    def _note(self, scope: dict[str, Any], path: str, status: int) -> bool:
        """False if there should be a line, and it could not be written."""
        person, (address, uid) = scope.get("user"), scope["client"] or ("", 0)
        is_change = person is not None and scope["method"] != "GET" and path not in _ONLY_ASKING
        if status in _REFUSED or ((is_change or DETAIL in scope) and status != _TOO_OFTEN):
            record = {
                "user": person and person.user,
                "how": person and person.how,
                "from": f"uid {uid}" if address == BY_SOCKET else address,
                "request": f"{scope['method']} {path}?{scope['query_string'].decode('latin-1')}".removesuffix("?"),
                "status": status,
                **scope.get(DETAIL, {}),
            }
            return self.audit.write(record)
        return True
