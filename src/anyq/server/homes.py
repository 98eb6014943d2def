"""Each user's side of the server: their files on this host, and the credentials that their jobs carry."""

import contextlib
import socket
from typing import Any

from anyq.server import places
from anyq.server.channel import Channel, DepotError
from anyq.server.engine import Engine
from anyq.server.places import Afar, Here
from anyq.server.porter import Porter
from anyq.server.threads import in_own_thread
from anyq.server.wallet import Wallet

DEPUTY_TIMEOUT_S = 60
LONGEST_TRANSFER_S = 86400


class Home:
    """Its methods call a Porter with the user's rights."""

    def __init__(self, place: Here | Afar, wallet: Wallet) -> None:
        self.place, self.wallet, self._porter = place, wallet, Porter()

    async def call(self, method: str, *arguments: Any) -> Any:
        if isinstance(self.place, Afar):
            return await self.place.call("porter", method, *arguments)
        return await in_own_thread(getattr(self._porter, method), *arguments)

    async def with_depot(self, depot: Channel, timeout_s: float, method: str, *arguments: Any) -> Any:
        if isinstance(self.place, Here):
            return await in_own_thread(getattr(self._porter, method), depot, *arguments)
        async with self.place.opened(LONGEST_TRANSFER_S) as deputy:  # It may hang, and must hold up no other call.
            return await in_own_thread(_lend, deputy, (timeout_s, method, *arguments), depot)


def _lend(deputy: Channel, call: tuple[Any, ...], channel: Channel) -> Any:
    deputy.ask("porter_with_depot", *call)
    deputy.sink.flush()
    deputy.source.readline(1)
    socket.send_fds(deputy.socket, [b"."], [channel.socket.fileno()])
    channel.mark_progress()
    while deputy.source.peek(1).startswith(b"\n"):
        deputy.source.read(1)
        with contextlib.suppress(ConnectionError):  # The deputy may finish without it.
            channel.mark_progress()
    try:
        return deputy.answer()
    except DepotError as error:  # It may have been halfway through a parcel.
        raise ConnectionError(str(error)) from error


class Homes:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.known: dict[str, Home] = {}

    def of(self, user: str) -> Home:
        """A personal server has one, whatever its owner was called when a job was submitted."""
        user = user if self.engine.is_shared else "own"
        if user not in self.known:
            folder = self.engine.own_folder(user)
            place = places.of_deputy(user, folder, DEPUTY_TIMEOUT_S) if self.engine.is_shared else Here(folder, "")
            self.known[user] = Home(place, Wallet(f"{self.engine.paths.credentials}/{user}"))
        return self.known[user]

    def close(self) -> None:
        for home in self.known.values():
            home.place.close()
