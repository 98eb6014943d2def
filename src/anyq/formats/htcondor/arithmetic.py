"""Constant ClassAd expressions, as in `queue 2*5`, `$INT(n + 1)` and `request_memory = 4 * 1024`."""

from __future__ import annotations

from anyq.formats.expressions import tokens
from anyq.limits import MAX_EXPRESSION_CHARS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    Value = int | float | str

_LEVELS = (("||",), ("&&",), ("==", "!=", "=?=", "=!="), ("<", "<=", ">", ">="), ("+", "-"), ("*", "/", "%"))
_PRECEDENCE = {operator: level for level, operators in enumerate(_LEVELS) for operator in operators}
_MAX_DEPTH = 50


class _NotConstant(Exception):
    pass


def constant(text: str, names: Mapping[str, int] | None = None) -> Value | None:
    """The value of `text`, or None if it takes the ClassAd library to tell. `names` are in lower case."""
    if text.isascii() and text.isdigit() and len(text) < 19:
        return int(text)
    if len(text) > MAX_EXPRESSION_CHARS:
        return None
    parser = _Parser(text, names or {})
    try:
        value = parser.expression(0)
    except (_NotConstant, ArithmeticError):
        return None
    return None if parser.pending else value


def number(text: str, names: Mapping[str, int] | None = None) -> int | float | None:
    value = constant(text, names)
    return None if isinstance(value, str) else value


class _Parser:
    def __init__(self, text: str, names: Mapping[str, int]) -> None:
        self.pending = tokens(text)[::-1]
        self._names = {"true": True, "false": False, **names}

    def expression(self, depth: int) -> Value:
        value = self._binary(0, depth)
        if not self._takes("?"):
            return value
        chosen = self.expression(depth + 1)
        self._expect(":")
        otherwise = self.expression(depth + 1)
        return chosen if _number(value) else otherwise

    def _binary(self, level: int, depth: int) -> Value:
        value = self._operand(depth)
        while self.pending and _PRECEDENCE.get(self.pending[-1][1], -1) >= level:
            operator = self.pending.pop()[1]
            value = _apply(operator, value, self._binary(_PRECEDENCE[operator] + 1, depth + 1))
        return value

    def _operand(self, depth: int) -> Value:
        if not self.pending or depth > _MAX_DEPTH:
            raise _NotConstant
        kind, word = self.pending.pop()
        if kind == "number" and len(word) < 30:
            return _number(int(word) if word.isdigit() else float(word))
        if kind == "string" and "\\" not in word:
            return word[1:-1]
        if kind == "name" and self._takes("("):
            return self._call(word.lower(), self._arguments(")", depth))
        if kind == "name" and word.lower() in self._names:
            return self._names[word.lower()]
        if word in ("-", "+", "!"):
            value = _number(self._operand(depth + 1))
            return not value if word == "!" else -value if word == "-" else value
        if word != "(":
            raise _NotConstant
        inner = self.expression(depth + 1)
        self._expect(")")
        return inner

    def _arguments(self, closing: str, depth: int) -> list[Value]:
        found: list[Value] = []
        while not self._takes(closing):
            if found:
                self._expect(",")
            if depth > _MAX_DEPTH:
                raise _NotConstant
            found += self._arguments("}", depth + 1) if self._takes("{") else [self.expression(depth + 1)]
        return found

    def _call(self, name: str, arguments: list[Value]) -> Value:
        if name == "ifthenelse" and len(arguments) == 3:
            return arguments[1] if _number(arguments[0]) else arguments[2]
        if name == "time" and "currenttime" in self._names:
            return self._names["currenttime"]
        numbers = [_number(argument) for argument in arguments]
        if name in ("min", "max") and numbers:
            return min(numbers) if name == "min" else max(numbers)
        if name == "pow" and len(numbers) == 2 and numbers[0] >= 0 and abs(numbers[1]) < 64:
            return _number(numbers[0] ** numbers[1])
        if name not in ("int", "real", "floor", "ceiling", "round") or len(numbers) != 1:
            raise _NotConstant
        (only,) = numbers
        rounded = {"int": int(only), "floor": int(only // 1), "ceiling": -int(-only // 1), "round": round(only)}
        return rounded.get(name, float(only))

    def _takes(self, word: str) -> bool:
        return bool(self.pending and self.pending[-1][1] == word and self.pending.pop())

    def _expect(self, word: str) -> None:
        if not self._takes(word):
            raise _NotConstant


def _number(value: Value) -> int | float:
    if isinstance(value, str) or not abs(value) < 2**63:
        raise _NotConstant
    return value


def _apply(operator: str, left: Value, right: Value) -> Value:
    if operator in ("=?=", "=!="):
        return (type(left) is type(right) and left == right) == (operator == "=?=")
    if operator in ("==", "!=") and isinstance(left, str) and isinstance(right, str):
        return (left.lower() == right.lower()) == (operator == "==")
    a, b = _number(left), _number(right)
    if operator in ("/", "%"):
        whole = int(abs(a) // abs(b)) * (1 if (a < 0) == (b < 0) else -1)  # Towards zero, as in C.
        if operator == "%":
            return a - whole * b
        return a / b if isinstance(a, float) or isinstance(b, float) else whole
    sums = {"+": a + b, "-": a - b, "*": a * b, "&&": bool(a and b), "||": bool(a or b)}
    comparisons = {"==": a == b, "!=": a != b, "<": a < b, "<=": a <= b, ">": a > b, ">=": a >= b}
    return _number((sums | comparisons)[operator])
