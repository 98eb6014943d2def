"""Errors that reach the user as a message and an exit status, never as a traceback."""


class AnyqError(Exception):
    """The operation failed."""

    exit_status = 1
    http_status = 409


class InputError(AnyqError):
    """The user's options, job file or configuration are wrong."""

    exit_status = 2
    http_status = 400


class SignInError(AnyqError):
    """The caller has not shown who they are."""

    http_status = 401


class ForbiddenError(AnyqError):
    """The caller may not do that."""

    http_status = 403


class TooManyRequestsError(AnyqError):
    http_status = 429


class NotFoundError(AnyqError):
    """No such job, task or pool."""

    http_status = 404


class UnavailableError(AnyqError):
    """The server cannot be reached, or cannot store anything just now."""

    http_status = 503
