"""The comparison of a model's forecast error with those of the baselines, as ratios and as sentences."""

from collections.abc import Mapping

from l96exp.evaluation.baselines import TITLES

BEATS, TIES, LOSES = "beats", "ties with", "loses to"
_TIE_TOLERANCE = 0.05  # relative; the default `tolerance` within which a search treats two windows as equal
_NEGLIGIBLE_ERROR = 1e-6  # standard deviations; smaller errors are float32 round-off


def get_baseline_errors(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return the forecast error of each baseline by its title, in ascending order."""
    errors = {title: metrics[key] for name, title in TITLES.items() if (key := f"{name}_forecast_error") in metrics}
    return dict(sorted(errors.items(), key=lambda item: item[1]))


def compute_error_ratio(metrics: Mapping[str, float]) -> float:
    """Return the model's forecast error divided by that of the best baseline."""
    best_error = min(get_baseline_errors(metrics).values())
    return max(metrics["forecast_error"], _NEGLIGIBLE_ERROR) / max(best_error, _NEGLIGIBLE_ERROR)


def classify_ratio(ratio: float) -> str:
    """Return `BEATS`, `TIES` or `LOSES` for a ratio of errors."""
    return BEATS if ratio < 1 - _TIE_TOLERANCE else TIES if ratio <= 1 + _TIE_TOLERANCE else LOSES


def format_leads(metrics: Mapping[str, float]) -> str:
    """Return the leads that `forecast_error` covers, such as `leads 1 to 15`. A stored run may lack the count."""
    if "forecast_leads" not in metrics:
        return "the scored leads"
    return "lead 1" if metrics["forecast_leads"] == 1 else f"leads 1 to {metrics['forecast_leads']:,.0f}"


def describe_best_baseline(metrics: Mapping[str, float]) -> str:
    """Return a sentence that compares the model with the best baseline."""
    error, (title, best_error) = metrics["forecast_error"], next(iter(get_baseline_errors(metrics).items()))
    if best_error < _NEGLIGIBLE_ERROR:
        model = "so is the model" if error < _NEGLIGIBLE_ERROR else f"the model errs by {error:.2g} standard deviations"
        return f"Over {format_leads(metrics)} {title} is exact, so there is nothing to gain; {model}."
    ratio = error / best_error
    return (
        f"Over {format_leads(metrics)} the model {classify_ratio(ratio)} the best baseline, {title} "
        f"({ratio:.3g}× its error)."
    )


def describe_other_baselines(metrics: Mapping[str, float]) -> list[str]:
    """Return one sentence on the remaining baselines, or none if the best baseline is exact."""
    (_, best_error), *others = get_baseline_errors(metrics).items()
    if best_error < _NEGLIGIBLE_ERROR:
        return []
    ratios = {title: metrics["forecast_error"] / error for title, error in others}
    *first, last = (f"{classify_ratio(ratio)} {title} ({ratio:.3g}×)" for title, ratio in ratios.items())
    return [f"Of the other baselines, over {format_leads(metrics)} it {', '.join(first)} and {last}."]
