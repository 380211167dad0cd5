"""How much history does a forecaster need when it sees only part of a chaotic system?"""

from l96exp.api import (
    bursts,
    evaluate,
    forecast,
    generate_data,
    limit,
    load_studies,
    report,
    search,
    split,
    train,
)
from l96exp.commands.result import Result
from l96exp.errors import NoResultError, UserError
from l96exp.models.contract import check_model
from l96exp.models.task import Task

__all__ = [
    "NoResultError",
    "Result",
    "Task",
    "UserError",
    "bursts",
    "check_model",
    "evaluate",
    "forecast",
    "generate_data",
    "limit",
    "load_studies",
    "report",
    "search",
    "split",
    "train",
]
