"""From an Authorization header to a person."""

from litestar.types import ControllerRouterHandler

from anyq.config.signin import SignInConfig
from anyq.errors import SignInError
from anyq.paths import Paths
from anyq.server.signin.person import Person


class SignIn:
    def __init__(self, paths: Paths) -> None:
        self.paths = paths

    def configure(self, config: SignInConfig) -> None:
        """Raises InputError, and changes nothing, if the table cannot be used."""

    def challenges(self) -> list[str]:
        """For the WWW-Authenticate headers of a 401."""
        return ["Bearer"]

    async def identify(self, authorization: str) -> Person:
        """Raises SignInError."""
        raise SignInError("sign in first")

    def routes(self) -> list[ControllerRouterHandler]:
        return []
