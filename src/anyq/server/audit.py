"""A shared server's record of who changed what, and of what was refused: one JSON object a line."""

import json
import logging
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from typing import Any

from anyq.server.guard import BY_SOCKET, Guard
from anyq.server.web import DETAIL

MAX_TEXT_CHARS = 500
_REFUSED, _TOO_OFTEN = (401, 403), 429


class Audited:
    """An ASGI application, around another."""

    def __init__(self, app: Any, guard: Guard, path: str) -> None:
        self.app, self.guard, self._file = app, guard, WatchedFileHandler(path, encoding="ascii")

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        async def noting(message: dict[str, Any]) -> None:
            if message["type"] == "http.response.start":
                self._note(scope, path, message["status"])
            await send(message)

        path = scope["path"]
        try:
            await self.app(scope, receive, noting)
        finally:
            if person := scope.get("user"):
                self.guard.leave(person.user)

    def _note(self, scope: dict[str, Any], path: str, status: int) -> None:
        person, (address, uid) = scope.get("user"), scope["client"] or ("", 0)
        is_change = person is not None and scope["method"] != "GET" and path != "/plans"
        if status in _REFUSED or ((is_change or DETAIL in scope) and status != _TOO_OFTEN):
            record = {
                "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
                "user": person and person.user,
                "how": person and person.how,
                "from": f"uid {uid}" if address == BY_SOCKET else address,
                "request": f"{scope['method']} {path}?{scope['query_string'].decode('latin-1')}".removesuffix("?"),
                "status": status,
                **scope.get(DETAIL, {}),
            }
            cut = {name: each[:MAX_TEXT_CHARS] if isinstance(each, str) else each for name, each in record.items()}
            self._file.handle(logging.makeLogRecord({"msg": json.dumps(cut)}))
