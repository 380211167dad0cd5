"""Keeping passwords out of logged parameters and of messages."""

import re

from l96exp.errors import UserError

_URL_PASSWORD = re.compile(r"://[^/@]*:[^/]*@|[?&;]password=", re.IGNORECASE)


def reject_password(name: str, value: object) -> None:
    """Raise `UserError` if `value` contains a password, because parameters are logged."""
    if _URL_PASSWORD.search(str(value)):
        raise UserError(
            f"{name} must not hold a password, because `mlflow run` logs every parameter. "
            "Take it out of the URL and set PGPASSWORD."
        )


def redact_password(text: str) -> str:
    """Replace every password in a URL with asterisks."""
    return re.sub(r"(?i)(password=)[^&\s]+", r"\1***", re.sub(r"(://[^/:@\s]*:)\S*@", r"\1***@", text))
