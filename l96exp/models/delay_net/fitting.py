"""Fitting a `delay_net`: network training, bias correction and member selection."""

import functools
import importlib
import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from l96exp.arrays import Array, require_memory
from l96exp.models.base import Task, TrainingCallback, compute_feedback_bounds, compute_forecast_errors
from l96exp.models.common.autoregression import Autoregression
from l96exp.models.common.channel_grouping import ChannelGrouping
from l96exp.models.delay_net.bias_correction import BiasCorrection
from l96exp.models.delay_net.examples import LossCallback
from l96exp.models.delay_net.fitted import MEMBERS, DelayNetFit
from l96exp.models.delay_net.network_config import NetworkConfig, build_one_step_config, count_features
from l96exp.models.delay_net.noise import NoiseFilter
from l96exp.models.delay_net.predictor import Predictor, prepare_training
from l96exp.models.delay_net.rollouts import forecast_recursive
from l96exp.parallel import run_concurrently, submit_to_thread

_MAX_DIRECT_OUTPUTS = 2000  # leads * channels per group; bounds the linear fit, which is cubic in them
_DIRECT_DECORRELATION_TIMES, _MIN_VALIDATION_FORECASTS = 2, 20  # heuristics that bound the direct leads
_BYTES_PER_INPUT, _TARGETS_PER_EXAMPLE, _BYTES_PER_WEIGHT = 50, 16, 60  # rough estimates for the memory check


def fit_delay_net(
    task: Task,
    grouping: ChannelGrouping,
    config: NetworkConfig,
    one_step_jitter: float,
    multi_step_jitter: float,
    seed: int,
    callback: TrainingCallback,
) -> DelayNetFit:
    """Train both networks concurrently, then select the members of the point forecast.

    Args:
        task: The data.
        grouping: The channels that share weights.
        config: The multi-step network's, from which the one-step network's is derived.
        one_step_jitter: The noise added to the one-step network's examples, in standard deviations.
        multi_step_jitter: The noise added to the multi-step network's inputs.
        seed: The seed of the examples, the initial weights and the batches.
        callback: Receives both networks' losses.

    Raises:
        UserError: The examples would not fit in memory.
        NoResultError: A loss is not finite.
    """
    one_step_config = build_one_step_config(config)
    value_count = config.example_count * (count_features(grouping, task.window)[1] + _TARGETS_PER_EXAMPLE)
    byte_count = _BYTES_PER_INPUT * value_count + _BYTES_PER_WEIGHT * config.depth * config.width**2
    require_memory(byte_count, f"Training on {config.example_count:,} examples", "Lower examples, width or t_l.")
    noise_rng, one_step_rng, multi_step_rng, bias_rng = np.random.default_rng(seed).spawn(4)
    prepare, leads = functools.partial(prepare_training, task, grouping), _count_direct_leads(task, grouping)

    def prepare_multi_step() -> tuple[NoiseFilter, Callable[[LossCallback], Predictor]]:
        noise_filter = NoiseFilter.fit(task, grouping, noise_rng)
        return noise_filter, prepare(leads, multi_step_jitter, config, multi_step_rng, noise_filter)

    prepared = submit_to_thread(
        lambda: run_concurrently(prepare_multi_step, lambda: prepare(1, one_step_jitter, one_step_config, one_step_rng))
    )
    importlib.import_module("l96exp.models.common.backend")  # TensorFlow's import overlaps with the preparation
    (noise_filter, train_multi_step), train_one_step = prepared.result()
    bounds = compute_feedback_bounds(task.train, shared=task.ring is not None)

    def build_callback(stage: str, prefix: str, step_count: int) -> LossCallback:
        return lambda step, training_loss, validation_loss: callback.report(
            stage, step, step_count, **{f"{prefix}train_loss": training_loss, f"{prefix}val_loss": validation_loss}
        )

    def fit_recursive_members() -> tuple[Predictor, BiasCorrection, Autoregression]:
        predictor = train_one_step(build_callback("one_step_net", "", one_step_config.step_count))
        sample = functools.partial(forecast_recursive, predictor, grouping, bounds, rng=bias_rng)
        return predictor, BiasCorrection.fit(sample, task, grouping), Autoregression.fit_best_order(task)

    multi_step_net, recursive_members = run_concurrently(
        lambda: train_multi_step(build_callback("multi_step_net", "leap_", config.step_count)), fit_recursive_members
    )
    one_step_net, bias_correction, autoregression = recursive_members
    members = (one_step_net, multi_step_net, autoregression)
    fitted = DelayNetFit(noise_filter, *members, bounds, grouping, np.ones(len(MEMBERS), bool), bias_correction)
    return replace(fitted, member_mask=_select_members(fitted, task))


def fit_one_step_network(
    task: Task,
    grouping: ChannelGrouping,
    *,
    examples: int,
    width: int,
    depth: int,
    steps: int,
    jitter: float,
    rng: np.random.Generator,
) -> Callable[[Array, int], Array]:
    """Train the one-step network alone, for experiments on its estimation error.

    Args:
        task: The data.
        grouping: The channels that share weights.
        examples: The number of training examples.
        width: The units per hidden layer.
        depth: The number of hidden layers.
        steps: The number of optimiser steps.
        jitter: The noise added to the examples, in standard deviations.
        rng: The source of all randomness.

    Returns:
        A function from histories (origins, window, channels) and a number of steps to the mean forecast.
    """
    train = prepare_training(task, grouping, 1, jitter, NetworkConfig(examples, width, depth, steps), rng)
    bounds = compute_feedback_bounds(task.train, shared=task.ring is not None)
    return functools.partial(forecast_recursive, train(lambda *_: None), grouping, bounds, rng=None)


def _count_direct_leads(task: Task, grouping: ChannelGrouping) -> int:
    validation_rows = len(task.validation_segment) - task.validation_segment.context
    leads = min(_DIRECT_DECORRELATION_TIMES * task.decorrelation_steps, validation_rows // _MIN_VALIDATION_FORECASTS)
    return max(2, min(max(task.leads, leads), _MAX_DIRECT_OUTPUTS // grouping.group_size))


def _select_members(fitted: DelayNetFit, task: Task) -> Array:
    """Return the mask of the members whose mean has the lowest validation error."""
    leads = fitted.direct_leads if task.ring else min(fitted.direct_leads, task.leads)
    history, truth = task.sample_validation_windows(leads)
    forecasts = fitted.forecast_members(*fitted.noise_filter.denoise(history, fitted.grouping), leads)
    forecasts, truth = forecasts[..., task.targets], truth[..., task.targets]
    masks = np.array(list(itertools.product([False, True], repeat=len(MEMBERS)))[1:])
    return min(masks, key=lambda mask: compute_forecast_errors(forecasts[mask].mean(axis=0), truth).mean())
