"""Sizes past which input is refused. docs/commands.md lists them."""

MAX_TASKS = 10_000_000
MAX_PARTS = 100_000
MAX_SHAPES_PER_JOB = 10_000
MAX_SCRIPT_BYTES = 4 * 2**20
MAX_REQUEST_BYTES = 128 * 2**20
MAX_EXPRESSION_CHARS = 20_000
MAX_AMOUNT = 2**40
