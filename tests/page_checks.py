"""Checks that apply to the description of every run."""

import re

from l96exp.tracking.compat import MAX_TAG_LENGTH


def get_checked_description(run):
    """Return a run's description, after checking that it is complete, starts with a sentence, and has no markup."""
    page = run.data.tags["mlflow.note.content"]
    assert len(page) < MAX_TAG_LENGTH
    assert "```" not in page
    assert "<" not in page
    assert re.match(r"[*]*[A-Z]\w* .*\w.*\.", page)
    assert not re.search(r"\b(nan|None)\b(?! of)", page)
    return page
