"""Names and values within MLflow's limits. MLflow rejects an invalid name, and silently truncates a long value."""

import hashlib
import re

from l96exp.tracking.compat import MAX_NAME_LENGTH, is_valid_name

ARTIFACT_MARK = "See the artifact "
_MAX_NAME_STEM_LENGTH = 200  # leaves room for a digest within `MAX_NAME_LENGTH`


def compute_text_digest(text: str) -> str:
    """Return a digest of 12 hexadecimal characters."""
    return hashlib.sha256(_escape_unstorable(text).encode()).hexdigest()[:12]


def escape_markdown(text: str) -> str:
    """Return Markdown that displays `text` literally, on one line, without links or emoji."""
    return re.sub(r"[\\`*_\[\]<>|#&~@]|:(?=\S)", lambda match: f"&#{ord(match[0])};", " ".join(text.split()))


def sanitize_name(name: str) -> str:
    """Return `name` if MLflow accepts it, and otherwise a valid name that a digest makes unique."""
    if is_valid_name(name):
        return name
    return f"{re.sub(r'[^\w-]', '_', name)[:_MAX_NAME_STEM_LENGTH]}_{compute_text_digest(name)}"


def truncate_run_name(name: str) -> str:
    """Return `name`, truncated to `MAX_NAME_LENGTH`."""
    name = _escape_unstorable(name)
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[: MAX_NAME_LENGTH - 1]}…"


def truncate_value(value: object, max_length: int) -> tuple[str, dict[str, bytes]]:
    """Return the value as text of at most `max_length`, and the artifact with its full text if it was truncated."""
    text = _escape_unstorable(value)
    if len(text) <= max_length:
        return text, {}
    path = f"long_text/{compute_text_digest(text)}.txt"
    suffix = f"… {ARTIFACT_MARK}{path}"
    return text[: max_length - len(suffix)] + suffix, {path: text.encode()}


def _escape_unstorable(value: object) -> str:
    """Escape what databases reject: NUL, and the surrogates that stand for undecodable bytes in file names."""
    return str(value).encode("utf-8", "backslashreplace").decode().replace("\0", "\\x00")
