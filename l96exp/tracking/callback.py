"""The callback that records trainings and searches in MLflow."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from l96exp import serialization
from l96exp.errors import NoResultError, UserError
from l96exp.experiments.config import compute_json_digest
from l96exp.experiments.trainer import Trainer, TrainerCallback, TrainingResult
from l96exp.experiments.training import TrainedModels
from l96exp.forecaster import Forecaster
from l96exp.interrupts import defer_signals
from l96exp.parallel import submit_to_thread
from l96exp.reporting.artifacts import build_artifacts
from l96exp.reporting.summary import Link, Summary
from l96exp.reporting.training_summary import summarize_training
from l96exp.studies.callbacks import SearchCallback
from l96exp.studies.fits import FinalOutput, FitOutput, TrialSpec
from l96exp.studies.state import CompletedFit, FinalModel, SearchState
from l96exp.studies.sweep import OPTIMAL_PREFIXES, FitRecord
from l96exp.tracking import queries, run_logging, search_logging
from l96exp.tracking.cache import CheckpointFile, NumberCache, open_entropy_cache
from l96exp.tracking.datasets import log_input
from l96exp.tracking.descriptions import log_run_description
from l96exp.tracking.models import WEIGHTS, has_model
from l96exp.tracking.runs import Run, get_launch_run_id, open_run
from l96exp.tracking.store import Store
from l96exp.tracking.tags import MODEL_RUN_TAG, PARENT_TAG


class MlflowCallback(TrainerCallback, SearchCallback):
    """Records a `Trainer` or searches as MLflow runs, and restores a search's fits from its earlier runs.

    A model is logged before it is scored, so that no later failure can lose it.

    Args:
        store: The tracking store.
        extra_parameters: Further parameters of a training's run.
        run_name_suffix: Appended to the name of a training's run.

    Attributes:
        run_id: The run of the training.
        has_model: Whether that run holds the model.
        search_run_ids: The run of each search, by the search's name.
    """

    def __init__(
        self, store: Store, extra_parameters: Mapping[str, Any] | None = None, run_name_suffix: str = ""
    ) -> None:
        self.run_id: str | None = None
        self.has_model = False
        self.search_run_ids: dict[str, str] = {}
        self._store, self._extra_parameters, self._run_name_suffix = store, extra_parameters or {}, run_name_suffix
        self._sparsity_runs: dict[str, Run] = {}  # by study token

    @functools.cached_property
    def entropy_cache(self) -> NumberCache:
        """The store's cache of the entropies of true series."""
        return open_entropy_cache(self._store)

    @contextlib.contextmanager
    def observe_training(self, trainer: Trainer) -> Iterator[None]:
        config = trainer.config
        self._data_digest = submit_to_thread(trainer.dataset.compute_digest)
        self._uncalibrated: Forecaster | None = None
        key = config.get_identity() | {"t_l": trainer.window, "version": config.compute_code_version()}
        key |= dict.fromkeys(config.model.stopping_parameters)
        trainer.monitor.checkpoint = checkpoint = CheckpointFile(self._store, compute_json_digest(key))
        name = run_logging.format_run_name(config, trainer.window) + self._run_name_suffix
        with open_run(self._store, "train", name) as self._run:
            self.run_id = self._run.id
            run_logging.log_experiment_config(self._run, config, trainer.window)
            self._run.log_params({**self._extra_parameters, "starts": len(trainer.test.origins)})
            run_logging.log_data(self._run, config.source)
            try:
                yield
            except BaseException as error:
                if self._uncalibrated:  # it can forecast without prediction intervals
                    self.on_models_ready(trainer, TrainedModels(self._uncalibrated, self._uncalibrated))
                elif isinstance(error, NoResultError):
                    self._run.log_metrics({"diverged": 1.0})
                raise
        if trainer.monitor.checkpoint:  # a model unsets it to keep a checkpoint of a longer training
            checkpoint.discard()

    def on_step(self, stage: str, step: int, total: int, losses: dict[str, float]) -> None:
        self._run.log_metrics(losses, step)

    def on_first_fit(self, trainer: Trainer, forecaster: Forecaster) -> None:
        with defer_signals():
            self._uncalibrated = forecaster
            run_logging.log_model_artifacts(self._run, forecaster)

    def on_models_ready(self, trainer: Trainer, models: TrainedModels) -> None:
        with defer_signals():
            self._uncalibrated = None
            self._warnings = run_logging.log_model_artifacts(self._run, models.evaluated, models.refitted)
            self.has_model = not self._warnings
            self._run.log_params({"t_l": models.refitted.window})
            self._run.rename(
                run_logging.format_run_name(trainer.config, models.refitted.window) + self._run_name_suffix
            )

    def on_training_end(self, trainer: Trainer, result: TrainingResult) -> None:
        evaluation, window = result.evaluation, result.models.refitted.window
        evaluation.statements += self._warnings
        with self._run.open_artifact_directory() as directory:
            forecaster = result.models.refitted
            forecaster.model.export_artifacts(forecaster.fitted, directory, forecaster.decorrelation_steps)
        log_input(self._run, trainer.dataset, self._data_digest.result(), "training")
        summary = summarize_training(trainer.config, evaluation, window, self.run_id, self.has_model)
        run_logging.log_evaluation(self._run, evaluation, build_artifacts(evaluation), summary)

    @contextlib.contextmanager
    def observe_searches(self, searches: Sequence[SearchState]) -> Iterator[None]:
        for search in searches:
            self._restore_fits(search)
        with contextlib.ExitStack() as stack:
            runs = {}
            for name, config in {search.config.name: search.config for search in searches}.items():
                earlier = queries.find_newest_run(self._store, {"kind": "search", "study": name})
                tags, resume = {"study": name, "family": config.family}, earlier.info.run_id if earlier else None
                runs[name] = run = stack.enter_context(open_run(self._store, "search", f"search {name}", tags, resume))
                run.log_params(config.identity | {"study": name})
                run.set_description(search_logging.RUNNING_DESCRIPTION, is_final=False)
                self.search_run_ids[name] = run.id
            if get_launch_run_id():  # every search has resumed its own run, so the run of `mlflow run` is unused
                with open_run(self._store, "resume", f"resume {searches[0].config.name}") as launch_run:
                    links = [Link(f"The search {name}", run.id) for name, run in runs.items()]
                    text = "This command continued an earlier search, which holds the results."
                    log_run_description(launch_run, Summary(text, links=links))
            yield
            for name, run in runs.items():
                results = [search.build_result() for search in searches if search.config.name == name]
                search_logging.log_search_end(run, results)

    @contextlib.contextmanager
    def observe_search(self, search: SearchState) -> Iterator[None]:
        config = search.config
        earlier = queries.find_newest_run(self._store, {"kind": "sparsity", "token": search.token})
        tags = {PARENT_TAG: self.search_run_ids[config.name], "study": config.name}
        tags |= {"optuna_study": config.study_name, "token": search.token}
        name, resume = f"s={config.s} {config.name}", earlier.info.run_id if earlier else None
        with open_run(self._store, "sparsity", name, tags, resume) as run:
            self._sparsity_runs[search.token] = run
            search_logging.log_sparsity_start(run, search)
            search.study.set_user_attr("mlflow_run_id", run.id)
            yield
            run.log_metrics(search.limit_metrics)
            if search.final_model:
                run.set_tags({MODEL_RUN_TAG: search.final_model.run_id})
            search_logging.log_sparsity_end(run, search.build_result())

    def on_batch_end(self, search: SearchState) -> None:
        self._sparsity_runs[search.token].log_settings(search.build_sweep().settings.model_dump())

    def on_fit_end(self, search: SearchState, spec: TrialSpec, fit: CompletedFit, output: FitOutput) -> CompletedFit:
        run_id = search_logging.log_fit(self._sparsity_runs[search.token], search, spec, fit.record, output)
        return self._build_stored_fit(replace(fit.record, run_id=run_id), output.archive is not None)

    def load_final_model(self, search: SearchState, fit: FitRecord) -> FinalModel | None:
        tags = search_logging.build_final_run_tags(self._sparsity_runs[search.token], fit)
        if not (run := queries.find_newest_run(self._store, tags, "FINISHED")) or not has_model(run):
            return None
        run_id, metrics = run.info.run_id, run.data.metrics
        return FinalModel(
            queries.get_test_metrics(metrics),
            {name[4:]: value for name, value in metrics.items() if name.startswith("val_") and name != "val_loss"},
            lambda: serialization.deserialize_forecaster(self._store.read_artifact(run_id, WEIGHTS)),
            run_id=run_id,
        )

    def on_test_end(
        self, search: SearchState, spec: TrialSpec, fit: FitRecord, output: FinalOutput, model: FinalModel
    ) -> FinalModel:
        parent = self._sparsity_runs[search.token]
        return replace(model, run_id=search_logging.log_final_model(parent, search, spec, fit, output))

    def _restore_fits(self, search: SearchState) -> None:
        """Rebuild the search's state from the finished runs of its fits."""
        if parent := queries.find_newest_run(self._store, {"kind": "sparsity", "token": search.token}):
            runs = self._store.search_runs({"kind": "trial", PARENT_TAG: parent.info.run_id}, everywhere=True)
            fits = [self._build_stored_fit(queries.read_fit_record(self._store, run), has_model(run)) for run in runs]
            search.fits += reversed(fits)
            prefixes, metrics = ("limit_t_l", *OPTIMAL_PREFIXES), parent.data.metrics
            search.limit_metrics |= {name: value for name, value in metrics.items() if name.startswith(prefixes)}
        elif search.study.user_attrs["has_fits"]:
            raise UserError(
                f"The runs of the study {search.config.study_name} are not in this tracking store. "
                "Restore them, set MLFLOW_TRACKING_URI as it was, or give a new name as study."
            )

    def _build_stored_fit(self, record: FitRecord, has_archive: bool) -> CompletedFit:
        run_id = str(record.run_id)
        return CompletedFit(
            record,
            lambda: self._store.read_artifact(run_id, WEIGHTS) if has_archive else None,
            lambda: queries.read_curves(self._store, run_id),
        )
