"""The exceptions that l96exp raises deliberately."""


class UserError(ValueError):
    """An invalid request. The message states the rule, the value received and the fix. Exit status 2."""


class NoResultError(RuntimeError):
    """A valid request that produced no reliable result. Exit status 1."""


class NotStorableError(ValueError):
    """A user-defined fit that only pickle could serialize. The run continues without a logged model."""
