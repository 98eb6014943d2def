import socket

import pytest

from tests.clouds import beds


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """A library that looked for credentials or metadata elsewhere would be stopped before it sent anything."""
    resolve, strays = socket.getaddrinfo, []

    def resolve_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            strays.append(host)
            raise OSError(f"tests do not call {host}")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    yield
    assert not strays


def _fixtures(kind):
    @pytest.fixture(scope="session", name=f"{kind}_service")
    def service():
        with getattr(beds, kind)() as bed:
            yield bed

    @pytest.fixture(name=kind)
    def emptied(request):
        with request.getfixturevalue(f"{kind}_service").in_this_process() as bed:
            yield bed
            bed.reset()

    return service, emptied


libvirt_service, libvirt = _fixtures("libvirt")
ec2_service, ec2 = _fixtures("ec2")
openstack_service, openstack = _fixtures("openstack")
