"""Stands between a client and libvirt's daemon, so that a test can act while a call is being carried out."""

import contextlib
import socket
import socketserver
import struct
import threading

# The numbers of procedures in libvirt's remote protocol.
MAKE_VOLUME, SAVE, DELETE_VOLUME = 93, 182, 94


class Relay(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, bed):
        path = bed.folder / "run/relay"
        super().__init__(str(path), None)
        path.chmod(0o666)
        self.uri, self._daemon = f"qemu+unix:///session?socket={path}", bed.uri.partition("socket=")[2]
        self.during = {}  # By procedure, what to do once, in place of passing on its answer.

    def finish_request(self, client, _):
        with socket.socket(socket.AF_UNIX) as daemon:
            daemon.connect(self._daemon)
            is_cut = threading.Event()
            threading.Thread(target=_answer, args=(daemon, client, is_cut), daemon=True).start()
            with contextlib.suppress(OSError):
                while head := client.recv(16, socket.MSG_WAITALL):
                    length, _, _, procedure = struct.unpack("!4I", head)
                    message = head + client.recv(length - len(head), socket.MSG_WAITALL)
                    if act := self.during.pop(procedure, None):
                        is_cut.set()
                    daemon.sendall(message)
                    if act:
                        act()
                daemon.shutdown(socket.SHUT_RDWR)


def _answer(daemon, client, is_cut):
    with contextlib.suppress(OSError):
        while (data := daemon.recv(2**16)) and not is_cut.is_set():
            client.sendall(data)


@contextlib.contextmanager
def relaying(bed):
    with Relay(bed) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
