"""`train`: fit a model, log it, and score it on test data."""

from dataclasses import replace

from l96exp.commands.result import Result
from l96exp.commands.result_logging import build_result
from l96exp.commands.run_names import format_run_name_suffix
from l96exp.config.builders import build_experiment_config, open_store, override_model_parameters
from l96exp.config.command_parameters import Train
from l96exp.errors import UserError
from l96exp.experiments.trainer import Trainer
from l96exp.parallel import submit_to_thread
from l96exp.reporting import terminal
from l96exp.reporting.progress_callback import ProgressCallback
from l96exp.reporting.training_summary import summarize_training


def run(request: Train) -> Result:
    """Train one model. Every error that can be detected before the fit is raised before a run is opened."""
    for name in ("study", "storage"):
        if request.t_l != "best" and (value := getattr(request, name)):
            raise UserError(f"{name}={value} has an effect on train only with t_l=best. Leave it out.")
    store = open_store(request) if request.data_run or request.t_l == "best" else None
    config = build_experiment_config(request, store)
    if request.t_l != "best":
        window = request.t_l
    elif store is None:
        raise UserError("t_l=best reads a stored search, and track=False opens no store. Give a number.")
    else:
        from l96exp.commands.study_lookup import load_recommended_window  # imports Optuna

        window, tuned = load_recommended_window(request, config, store.directory)
        unset = {name: value for name, value in tuned.items() if name not in request.model_parameters}
        config = replace(config, model=override_model_parameters(config.model, unset))
    loading = submit_to_thread(config.source.load_dataset)  # overlaps with the import of MLflow
    store, tracker = store or open_store(request), None
    if store:
        from l96exp.tracking.callback import MlflowCallback  # imports MLflow

        tracker = MlflowCallback(store, {"preset": request.preset}, format_run_name_suffix(request))
    terminal.print_lines(*loading.result().notes)
    trainer = Trainer(config, loading.result(), window, tracker.entropy_cache if tracker else None)
    result = trainer.run([*filter(None, [tracker]), ProgressCallback()])
    run_id, is_serializable = (tracker.run_id, tracker.has_model) if tracker else (None, True)
    summary = summarize_training(config, result.evaluation, result.models.refitted.window, run_id, is_serializable)
    terminal.print_summary(summary, store, run_id)
    return build_result(run_id, result.evaluation, summary, lambda: result.models.refitted, result.compute_importance)
