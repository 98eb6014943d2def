"""Keystone, Nova, Glance and Neutron, as far as anyq uses them, after their API references. Nothing boots."""

import base64
import re
import threading
import uuid

from werkzeug.exceptions import HTTPException
from werkzeug.routing import Map, Rule
from werkzeug.wrappers import Request, Response

from tests.clouds.wire import answer

SECRET = "not a real secret"
PAGE = 2  # A cloud's `max_limit`: no request gets more.
IMAGES = {"11111111-1111-4111-8111-111111111111": "debian"}
NETWORKS = {"22222222-2222-4222-8222-222222222222": "private"}
FLAVOURS = {
    "1": {"name": "small", "vcpus": 1, "ram": 512, "disk": 10, "extra_specs": {}},
    "2": {"name": "large", "vcpus": 4, "ram": 8192, "disk": 40, "extra_specs": {}},
    "3": {"name": "gpu", "vcpus": 8, "ram": 32768, "disk": 40, "extra_specs": {"pci_passthrough:alias": "a100:2"}},
}
# The statuses that an action may start from, its task while it lasts, and the status that it ends in.
ACTIONS = {
    "shelve": (("ACTIVE", "SHUTOFF", "PAUSED", "SUSPENDED"), "shelving_image_uploading", "SHELVED_OFFLOADED"),
    "unshelve": (("SHELVED", "SHELVED_OFFLOADED"), "unshelving", "ACTIVE"),
    "suspend": (("ACTIVE",), "suspending", "SUSPENDED"),
    "resume": (("SUSPENDED",), "resuming", "ACTIVE"),
    "os-stop": (("ACTIVE", "ERROR"), "powering-off", "SHUTOFF"),
    "os-start": (("SHUTOFF",), "powering-on", "ACTIVE"),
}
FAULTS = {400: "badRequest", 401: "unauthorized", 403: "forbidden", 404: "itemNotFound", 409: "conflictingRequest"}
ROUTES = Map(
    [
        Rule(path, endpoint=name, methods=[method], strict_slashes=False)
        for method, path, name in [
            ("GET", "/identity/v3", "identity"),
            ("POST", "/identity/v3/auth/tokens", "token"),
            ("GET", "/compute/v2.1", "compute"),
            ("GET", "/<any(image,network):service>", "versions"),
            ("GET", "/<any(image,network):service>/<version>/<kind>", "things"),
            ("GET", "/<any(image,network):service>/<version>/<kind>/<thing>", "thing"),
            ("GET", "/compute/v2.1/flavors/detail", "flavours"),
            ("GET", "/compute/v2.1/flavors/<flavour>", "flavour"),
            ("GET", "/compute/v2.1/servers/detail", "list"),
            ("POST", "/compute/v2.1/servers", "create"),
            ("GET", "/compute/v2.1/servers/<server>", "show"),
            ("DELETE", "/compute/v2.1/servers/<server>", "delete"),
            ("POST", "/compute/v2.1/servers/<server>/action", "act"),
            ("POST", "/compute/v2.1/servers/<server>/metadata", "metadata"),
        ]
    ]
)


def fault(status, message, **headers):
    return answer({FAULTS.get(status, "computeFault"): {"code": status, "message": message}}, status, **headers)


class Fault(HTTPException):
    def __init__(self, status, message):
        super().__init__(response=fault(status, message))


class StandIn:
    """A task ends once a listing has shown it, unless `is_stuck`."""

    def __init__(self):
        self._lock = threading.Lock()
        self.reset()

    def reset(self):
        self.servers, self.tokens, self.wishes, self._outcomes = {}, set(), {}, {}
        self.max_cores, self.is_stuck, self.next_fault, self.max_version = 100, False, None, "2.96"
        self.build_fault = None  # For every new server, until it is cleared.

    def add(self, name, flavour="1", **fields):
        size, number = FLAVOURS[flavour], str(uuid.uuid4())
        addresses = {
            "private": [{"version": 4, "addr": f"192.0.2.{len(self.servers) + 1}", "OS-EXT-IPS:type": "fixed"}]
        }
        self.servers[number] = {"id": number, "name": name, "status": "ACTIVE", "OS-EXT-STS:task_state": None}
        self.servers[number] |= {"metadata": {}, "addresses": addresses, **fields}
        self.servers[number]["flavor"] = {"original_name": size["name"]} | {k: size[k] for k in size.keys() - {"name"}}
        return number

    def __call__(self, environ, start_response):
        request = Request(environ)
        try:
            name, values = ROUTES.bind_to_environ(environ).match()
            with self._lock:
                is_public = name in ("identity", "token", "compute", "versions")
                if not is_public and request.headers.get("X-Auth-Token") not in self.tokens:
                    raise Fault(401, "The request you have made requires authentication.")
                if "server" in values:
                    if values["server"] not in self.servers:
                        raise Fault(404, f"Instance {values['server']} could not be found.")
                    values["server"] = self.servers[values["server"]]
                response = getattr(self, f"_{name}")(request, **values)
        except HTTPException as error:
            response = error
        return response(environ, start_response)

    def _identity(self, request):
        return answer({"version": _version("v3.14", request.base_url)})

    def _compute(self, request):
        return answer({"version": _version("v2.1", request.base_url, min_version="2.1", version=self.max_version)})

    def _versions(self, request, service):
        path = {"image": "v2", "network": "v2.0"}[service]
        return answer({"versions": [_version("v2.0", f"{request.host_url}{service}/{path}/")]})

    def _token(self, request):
        if request.json["auth"]["identity"]["application_credential"]["secret"] != SECRET:
            return answer(
                {"error": {"code": 401, "message": "The request you have made requires authentication."}}, 401
            )
        self.tokens.add(token := uuid.uuid4().hex)
        paths = {"identity": "identity/v3", "compute": "compute/v2.1", "image": "image", "network": "network"}
        catalog = [
            {"type": kind, "endpoints": [{"interface": "public", "region_id": "one", "url": request.host_url + path}]}
            for kind, path in paths.items()
        ]
        about = {"expires_at": "2999-01-01T00:00:00Z", "catalog": catalog, "project": {"id": "p"}, "user": {"id": "u"}}
        return answer({"token": about}, 201, **{"X-Subject-Token": token})

    def _things(self, request, service, version, kind):
        known = {"images": IMAGES, "networks": NETWORKS}[kind]
        listed = [{"id": key, "name": name} for key, name in known.items() if request.args.get("name", name) == name]
        return answer({kind: listed})

    def _thing(self, request, service, version, kind, thing):
        if (name := {"images": IMAGES, "networks": NETWORKS}[kind].get(thing)) is None:
            raise Fault(404, f"{thing} could not be found.")
        found = {"id": thing, "name": name}
        return answer(found if kind == "images" else {"network": found})

    def _flavours(self, request):
        return _page(request, "flavors", [{"id": key, **size} for key, size in FLAVOURS.items()])

    def _flavour(self, request, flavour):
        if flavour not in FLAVOURS:
            raise Fault(404, f"Flavor {flavour} could not be found.")
        return answer({"flavor": {"id": flavour, **FLAVOURS[flavour]}})

    def _list(self, request):
        pattern = request.args.get("name", "")
        listed = [each for each in reversed(self.servers.values()) if re.search(pattern, each.get("name", ""))]
        if _microversion(request) < (2, 47):
            listed = [each | {"flavor": {"id": "1"}} for each in listed]
        page = _page(request, "servers", listed)
        if "servers_links" not in page.json and not pattern and not self.is_stuck:
            self.finish_tasks()
        return page

    def finish_tasks(self):
        for number, outcome in self._outcomes.items():
            if outcome is None:
                del self.servers[number]
            else:
                self.servers[number] |= {"OS-EXT-STS:task_state": None, **outcome}
        self._outcomes = {}

    def _begin(self, server, task, status):
        outcome = status and {"status": status}
        if self.next_fault and status:
            outcome, self.next_fault = {"status": "ERROR", "fault": {"code": 500, "message": self.next_fault}}, None
        server["OS-EXT-STS:task_state"], self._outcomes[server["id"]] = task, outcome
        return Response(status=202 if status else 204)

    def _create(self, request):
        wish = request.json["server"]
        if wish["imageRef"] not in IMAGES or wish["flavorRef"] not in FLAVOURS:
            raise Fault(400, "The image or the flavor could not be found.")
        if _microversion(request) >= (2, 37) and "networks" not in wish:
            raise Fault(400, "Invalid input for field/attribute server. 'networks' is a required property")
        if len(wish.get("user_data", "")) > 65535:
            raise Fault(400, "Invalid input for field/attribute user_data.")
        used, wanted = (
            sum(each["flavor"]["vcpus"] for each in self.servers.values()),
            FLAVOURS[wish["flavorRef"]]["vcpus"],
        )
        if used + wanted > self.max_cores:
            raise Fault(
                403, f"Quota exceeded for cores: Requested {wanted}, but already used {used} of {self.max_cores} cores"
            )
        number = self.add(wish["name"], wish["flavorRef"], status="BUILD", metadata=wish.get("metadata", {}))
        self.wishes[number] = wish | {"user_data": base64.b64decode(wish.get("user_data", ""), validate=True)}
        self.next_fault = self.next_fault or self.build_fault
        self._begin(self.servers[number], "scheduling", "ACTIVE")
        return answer({"server": {"id": number, "links": []}}, 202)

    def _show(self, request, server):
        return answer({"server": server})

    def _delete(self, request, server):
        return self._begin(server, "deleting", None)

    def _act(self, request, server):
        (action,) = request.json
        allowed, task, status = ACTIONS[action]
        _require(server, action, allowed)
        return self._begin(server, task, status)

    def _metadata(self, request, server):
        _require(server, "update metadata", ("ACTIVE", "PAUSED", "SUSPENDED", "SHUTOFF"))
        server["metadata"] |= request.json["metadata"]
        return answer({"metadata": server["metadata"]})


def _require(server, action, statuses):
    if server["status"] not in statuses or server["OS-EXT-STS:task_state"]:
        raise Fault(409, f"Cannot '{action}' instance {server['id']} while it is in vm_state {server['status']}")


def _version(name, url, **more):
    return {"id": name, "status": "CURRENT", "links": [{"rel": "self", "href": url}], **more}


def _microversion(request):
    return tuple(map(int, request.headers.get("OpenStack-API-Version", "compute 2.1").split()[1].split(".")))


def _page(request, kind, everything):
    ids, marker = [each["id"] for each in everything], request.args.get("marker")
    if marker and marker not in ids:
        raise Fault(400, f"marker [{marker}] not found")
    listed = everything[ids.index(marker) + 1 if marker else 0 :][:PAGE]
    query = "".join(f"&{name}={value}" for name, value in request.args.items() if name != "marker")
    links = len(listed) == PAGE and [{"rel": "next", "href": f"{request.base_url}?marker={listed[-1]['id']}{query}"}]
    return answer({kind: listed} | ({f"{kind}_links": links} if links else {}))
