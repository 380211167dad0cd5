"""The summary of a search, at one sparsity and over several."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from l96exp.evaluation.comparison import classify_ratio, compute_error_ratio, describe_other_baselines, format_leads
from l96exp.reporting.labels import ReportLabels, format_duration
from l96exp.reporting.model_summary import describe_skill, describe_weaknesses, format_data_label, format_valid_time
from l96exp.reporting.summary import Link, Summary, format_command
from l96exp.reporting.training_summary import suggest_model_command
from l96exp.reporting.window_by_lead import describe_window_by_lead
from l96exp.reporting.window_choice import build_window_rows, is_provisional
from l96exp.studies.state import SearchResult
from l96exp.studies.sweep import Sweep

_UNFINISHED = "The search is unfinished, so this may change. Run the same search command to continue it."
_SMOKE = "This is a smoke run (preset=smoke): its data and training are too small for its numbers to be cited."


def summarize_search(
    sweeps: Sequence[Sweep], labels: ReportLabels, run_ids: Mapping[int, str] | None = None, is_finished: bool = True
) -> Summary:
    """Summarize a search, with a table row for each sparsity or, if there is only one, for each window.

    Args:
        sweeps: The fits at each sparsity, in ascending order.
        labels: The names of the model and the data.
        run_ids: The run of each sparsity, for links.
        is_finished: Whether the search ran to its end.
    """
    ids = [(run_ids or {}).get(sweep.settings.s) for sweep in sweeps]
    if len(sweeps) == 1:
        summary = replace(_summarize_sweep(sweeps[0], labels), links=[Link("Its fits and their curve", ids[0])])
    else:
        sweeps_by_warning = defaultdict(list)
        for sweep in sweeps:
            for warning in _list_warnings(sweep):
                sweeps_by_warning[warning].append(sweep)
        remarks = [f"At {_format_sparsities(item)}: {warning}" for warning, item in sweeps_by_warning.items()]
        rows = [_build_sparsity_row(sweep, labels, run_id) for sweep, run_id in zip(sweeps, ids)]
        summary = Summary(_describe_curve(sweeps, labels), remarks, rows=rows)
    if any(sweep.settings.preset == "smoke" for sweep in sweeps):
        summary = replace(summary, remarks=[_SMOKE, *summary.remarks])
    return summary if is_finished else replace(summary, answer=f"{_UNFINISHED} {summary.answer}")


def summarize_search_result(
    result: SearchResult,
    sweeps: Sequence[Sweep],
    is_tracked: bool,
    run_ids: Mapping[int, str] | None = None,
    is_finished: bool = True,
) -> Summary:
    """Return `summarize_search` with the model's assumption, the notes on the data, and the next commands.

    `result` is that of one of the `sweeps`. Its tested model is referred to only if there is no other sweep.
    """
    experiment, model = result.config.experiment, result.final_model if len(sweeps) == 1 else None
    labels = ReportLabels.from_dataset(experiment.source, experiment.model.label)
    summary = summarize_search(sweeps, labels, run_ids, is_finished)
    next_steps = []
    if model and not (is_tracked and labels.is_simulated):
        next_steps.append(suggest_model_command(labels, model.run_id, model.is_serializable))
    if is_tracked:
        next_steps.append(f"For a report with figures: {format_command('report', study=result.config.name)}")
    return replace(
        summary,
        remarks=[*summary.remarks, *filter(None, [experiment.model.assumption])],
        next_step="\n".join(next_steps),
        data_notes=experiment.source.load_evaluation_splits().notes,
        links=[*summary.links, Link("The tested model, with its scores and figures", model.run_id if model else None)],
    )


def _summarize_sweep(sweep: Sweep, labels: ReportLabels) -> Summary:
    data = format_data_label(labels, sweep.settings.s) + _format_lead(sweep)
    metrics, reason = sweep.compute_metrics(), sweep.describe_selection()
    if (window := metrics.get("recommended_t_l")) is None:
        sentences = [f"There is no window for the model {labels.model} on {data}.", reason]
    else:
        tuned = "".join(f", with {name}={value}" for name, value in sweep.settings.tuned.items())
        sentences = [
            f"To forecast {data}, the model {labels.model} needs a window of {labels.format_steps(window)}.",
            f"Recommended t_l: {window} (90% interval {_format_interval(metrics)}){tuned}.",
            *(["This is provisional: it rests on too few fits."] if is_provisional(sweep) else []),
        ]
    remarks = [item for item in (*_list_warnings(sweep), reason) if item not in sentences]
    remarks += describe_other_baselines(sweep.test) if sweep.test else []
    sentences += [*_describe_required_windows([sweep], labels), *describe_skill(sweep.test, labels)]
    if "lead_error" in sweep.test:
        sentences.append(
            f"At lead {sweep.settings.lead} its error is {sweep.test['lead_error']:.3g} standard deviations, against "
            f"{sweep.test['lead_baseline_error']:.3g} for the better of persistence and climatology."
        )
    sentences += _describe_optimal_shares([sweep])
    return Summary(" ".join(sentences), [*remarks, *describe_window_by_lead(sweep)], rows=build_window_rows(sweep))


def _describe_curve(sweeps: Sequence[Sweep], labels: ReportLabels) -> str:
    """Describe the lowest and the highest sparsity. The table has the others."""
    if not (with_window := [sweep for sweep in sweeps if sweep.recommend_window()]):
        return f"There is no window for the model {labels.model} on {labels.data}, at any sparsity."
    windows = " and ".join(
        f"{labels.format_steps(metrics['recommended_t_l'])} at s = {s} (90% interval {_format_interval(metrics)})"
        for s, metrics in ((sweep.settings.s, sweep.compute_metrics()) for sweep in _select_extremes(with_window))
    )
    sentences = [
        f"To forecast {labels.data}{_format_lead(sweeps[0])}, the model {labels.model} needs a window of {windows}."
    ]
    if provisional := [sweep for sweep in with_window if is_provisional(sweep)]:
        sentences.append(f"At {_format_sparsities(provisional)} the window is provisional: it rests on too few fits.")
    if tested := [sweep for sweep in with_window if sweep.test]:
        valid_times = (
            f"{format_valid_time(item.test, labels)} at s = {item.settings.s}" for item in _select_extremes(tested)
        )
        sweeps_by_outcome = defaultdict(list)
        for sweep in tested:
            sweeps_by_outcome[classify_ratio(compute_error_ratio(sweep.test))].append(sweep)
        outcomes = ", and ".join(
            f"{verb} the best baseline at {'every sparsity' if len(item) == len(sweeps) else _format_sparsities(item)}"
            for verb, item in sweeps_by_outcome.items()
        )
        leads = " or ".join(dict.fromkeys(format_leads(sweep.test) for sweep in tested))
        sentences.append(f"On test data, forecasts hold for {' and '.join(valid_times)}.")
        sentences.append(f"Over {leads}, the model {outcomes}.")
    return " ".join([*sentences, *_describe_required_windows(sweeps, labels), *_describe_optimal_shares(sweeps)])


def _describe_required_windows(sweeps: Sequence[Sweep], labels: ReportLabels) -> list[str]:
    """Describe the shortest window that reaches `min_valid_steps`, for the sweeps with the target of the first."""
    if not (target := sweeps[0].settings.min_valid_steps):
        return []
    with_target = [
        sweep for sweep in sweeps if sweep.settings.min_valid_steps == target and sweep.compute_valid_steps()
    ]
    reached = [sweep for sweep in with_target if sweep.find_required_window(target)]
    sentences, duration = [], labels.format_steps(target)
    if reached:
        windows = " and ".join(
            labels.format_steps(sweep.compute_valid_time_metrics()["required_t_l"]) + _format_location([sweep], sweeps)
            for sweep in _select_extremes(reached)
        )
        sentences.append(f"To stay valid for {duration} on validation data, it needs a window of {windows}.")
    if missed := [sweep for sweep in with_target if not sweep.find_required_window(target)]:
        longest = max(max(sweep.compute_valid_steps().values()) for sweep in missed)
        sentences.append(
            f"No window stays valid for {duration}{_format_location(missed, sweeps)}: "
            f"the best reaches {labels.format_steps(longest)}."
        )
    return sentences


def _describe_optimal_shares(sweeps: Sequence[Sweep]) -> list[str]:
    if not (compared := [sweep for sweep in sweeps if "optimal_share" in sweep.compute_valid_time_metrics()]):
        return []
    shares = " and ".join(
        f"{sweep.compute_valid_time_metrics()['optimal_share']:.0%}{_format_location([sweep], sweeps)}"
        for sweep in _select_extremes(compared)
    )
    return [f"Its share of the optimal filter's valid time, at noise {min(compared[0].limit):g}, is {shares}."]


def _format_lead(sweep: Sweep) -> str:
    return f" at lead {sweep.settings.lead}" if sweep.settings.lead else ""


def _format_location(selected: Sequence[Sweep], sweeps: Sequence[Sweep]) -> str:
    return f" at {_format_sparsities(selected)}" if len(sweeps) > 1 else ""


def _list_warnings(sweep: Sweep) -> list[str]:
    warnings = sweep.list_warnings() + describe_weaknesses(sweep.test)
    if sweep.recommend_window() and not sweep.test:
        warnings.append("The recommended model has not been scored on test data.")
    if sweep.test.get("diverged") or sweep.test.get("collapsed"):
        failure = "diverged" if sweep.test["diverged"] else "collapsed to a near-constant value"
        warnings.append(f"The rollout of the tested model {failure}, so only its short forecasts are reliable.")
    return warnings


def _build_sparsity_row(sweep: Sweep, labels: ReportLabels, run_id: str | None) -> dict[str, object]:
    metrics, test = sweep.compute_metrics(), sweep.test
    window = metrics.get("recommended_t_l")
    return {
        "sparsity": Link(f"s = {sweep.settings.s}", run_id),
        "t_l": "none" if window is None else f"{window}{' (provisional)' * is_provisional(sweep)}",
        "duration": format_duration(window, labels.time_step) if window else None,
        "90% interval": _format_interval(metrics) if window else None,
        "required t_l": metrics.get("required_t_l", "none" if sweep.settings.min_valid_steps else None),
        f"valid time ({labels.unit}s)": test.get("valid_steps"),
        "share of optimal": f"{metrics['optimal_share']:.0%}" if "optimal_share" in metrics else None,
        "error ÷ best baseline's": compute_error_ratio(test) if test else None,
        "leads": round(test["forecast_leads"]) if "forecast_leads" in test else None,
    }


def _format_interval(metrics: Mapping[str, float]) -> str:
    return f"{metrics['recommended_t_l_low']} to {metrics['recommended_t_l_high']}"


def _select_extremes(sweeps: Sequence[Sweep]) -> Sequence[Sweep]:
    return sweeps if len(sweeps) == 1 else (sweeps[0], sweeps[-1])


def _format_sparsities(sweeps: Sequence[Sweep]) -> str:
    return f"s = {', '.join(str(sweep.settings.s) for sweep in sweeps)}"
