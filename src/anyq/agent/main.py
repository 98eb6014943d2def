"""The zipapp's entry. Only anyq itself writes these command lines."""

from __future__ import annotations

import sys


def main() -> None:
    verb, *arguments = sys.argv[1:]
    if verb == "forwarded":
        from anyq.agent import forwarded

        sys.exit(forwarded.run(arguments[0], int(arguments[1])))
    from anyq.agent import service

    service.serve(*arguments)
