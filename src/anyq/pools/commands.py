"""What every adapter does with its client commands' results."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import ParseError

from anyq.pools.adapter import PoolUnreachable
from anyq.pools.runner import Completed, Runner, command_name

Verdicts = Sequence[tuple[str, type[Exception]]]  # Patterns for a failed command's words. The first that matches wins.

_IDS_PER_COMMAND = 5000  # Keeps a list of ids below the kernel's limit on one argument.
_MAX_MESSAGE_CHARS = 1000


async def output(runner: Runner, argv: Sequence[str], *, stdin: str = "", verdicts: Verdicts = ()) -> str:
    """What a command prints, if it succeeds."""
    done = await runner.run(argv, stdin=stdin)
    if done.status != 0:
        raise failure(argv, done, verdicts)
    return done.stdout


async def output_despite(runner: Runner, argv: Sequence[str], harmless: str) -> str:
    """What a command prints, if it succeeds or each line of its complaint matches the pattern `harmless`."""
    return (await run_despite(runner, argv, harmless)).stdout


async def run_despite(runner: Runner, argv: Sequence[str], harmless: str) -> Completed:
    """Like `output_despite`, for a caller that reads the complaint too."""
    done = await runner.run(argv)
    lines = [line for line in (done.stderr.strip() or done.stdout).splitlines() if line.strip()]
    if done.status != 0 and not (done.status > 0 and lines and all(re.search(harmless, line) for line in lines)):
        raise failure(argv, done)
    return done


def failure(argv: Sequence[str], done: Completed, verdicts: Verdicts = ()) -> Exception:
    """The exception for a failed command. Words that are not recognised prove nothing: PoolUnreachable."""
    words = done.stderr.strip() or done.stdout.strip()
    was_killed = done.status < 0
    kinds = (kind for pattern, kind in verdicts if not was_killed and re.search(pattern, words, re.MULTILINE))
    name = command_name(argv)
    message = " ".join(re.sub(rf"(?m)^{re.escape(name)}: (error: )?", "", words).split())[:_MAX_MESSAGE_CHARS]
    return next(kinds, PoolUnreachable)(f"{name}: {message or f'ended with status {done.status}'}")


@contextlib.contextmanager
def reading(command: str) -> Iterator[None]:
    """Output that cannot be understood is no answer."""
    try:
        yield
    except (ValueError, LookupError, TypeError, ParseError) as error:
        raise PoolUnreachable(f"cannot understand what {command} printed: {error!r:.200}") from error


def batches(ids: Iterable[str], size: int = _IDS_PER_COMMAND) -> Iterator[list[str]]:
    ordered = sorted(set(ids))
    for first in range(0, len(ordered), size):
        yield ordered[first : first + size]
