"""Finds the rules that the configuration names."""

import logging
import math
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import entry_points
from typing import Any

from anyq.core.rules import BUILT_IN, Rules
from anyq.errors import InputError

ENTRY_POINTS = "anyq.rules"
_ANSWERS: dict[str, Callable[[Any], Any]] = dict.fromkeys(("run_s", "gap_s", "delay_s", "rank"), float)
_ANSWERS |= dict.fromkeys(("may_evict", "may_drain"), bool)

log = logging.getLogger("anyq")


class _MissingOption(KeyError):
    """Tells a key that the configuration lacks from a plug-in's own KeyError."""


class _Options(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise _MissingOption(key)


def load(name: str, options: Mapping[str, Any]) -> Rules:
    if name in BUILT_IN:
        return BUILT_IN[name](options)
    installed = entry_points(group=ENTRY_POINTS)
    if name not in installed.names:
        raise InputError(
            f"policy.rules: {name!r} is not installed; there are {', '.join([*BUILT_IN, *installed.names])}"
        )
    try:
        kind = installed[name].load()
    except Exception as error:
        raise InputError(f"policy.rules: the plug-in {name} does not load: {error!r}") from error
    if not (isinstance(kind, type) and issubclass(kind, Rules)):
        raise InputError(f"policy.rules: the plug-in {name} is not a subclass of anyq.policy.Rules")
    try:
        rules = kind(_Options(options))
    except _MissingOption as error:
        raise InputError(f"policy.options: the plug-in {name} needs the key {error}") from error
    except Exception as error:
        raise InputError(f"policy.options: the plug-in {name} does not start with these options: {error!r}") from error
    for method in filter(rules.overrides, _ANSWERS):
        setattr(rules, method, _guarded(rules, method))
    return rules


def _guarded(rules: Rules, method: str) -> Callable[..., Any]:
    """A plug-in's fault must not stop the scheduler. It is logged once, and the default's answer is used."""
    theirs, ours, has_failed = getattr(rules, method), partial(getattr(Rules, method), rules), False

    def call(*arguments: Any) -> Any:
        nonlocal has_failed
        try:
            answer = _ANSWERS[method](theirs(*arguments))
            if math.isnan(answer):
                raise ValueError("the answer is not a number")
        except (Exception, SystemExit) as error:
            if not has_failed:
                log.error("%s.%s failed, so the default answers: %r", type(rules).__name__, method, error)
            has_failed = True
            return ours(*arguments)
        return answer

    return call
