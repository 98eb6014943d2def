"""Serves a pretended cloud on loopback, and lets a test see and spoil the calls to it."""

import contextlib
import json
import threading

from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response


def answer(content, status=200, **headers):
    return Response(json.dumps(content), status, headers, content_type="application/json")


class Wire:
    def __init__(self, app, name_of):
        self.app, self.name_of = app, name_of
        self.reset()

    def reset(self):
        self.calls, self._spoilers = [], {}

    def spoil(self, call, *responses, after_effect=False):
        """The next such calls get these answers, or the usual one for None. With `after_effect`, they still count."""
        self._spoilers.setdefault(call, []).extend((each, after_effect) for each in responses)

    def sent(self, call):
        return [request for name, request in self.calls if name == call]

    def pass_on(self, request):
        where = (request.path, request.host_url, request.query_string.decode(), request.method)
        again = Request.from_values(*where, headers=list(request.headers), data=request.get_data())
        return Response.from_app(self.app, again.environ, buffered=True)

    def __call__(self, environ, start_response):
        request = Request(environ)
        request.get_data()  # Kept, for it to be read more than once.
        self.calls.append((name := self.name_of(request), request))
        spoiler, has_effect = (self._spoilers.get(name) or [(None, True)]).pop(0)
        response = self.pass_on(request) if has_effect or spoiler is None else None
        return (spoiler or response)(environ, start_response)


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


@contextlib.contextmanager
def serving(app):
    """Yields the port."""
    with make_server("127.0.0.1", 0, app, threaded=True, request_handler=_Quiet) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server.port
        finally:
            server.shutdown()
            thread.join()
