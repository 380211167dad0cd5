from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter
from series_tasks import SplitTask, generate_noise, simulate_logistic_map, simulate_lorenz63
from statsmodels.tsa.ar_model import AutoReg
from statsmodels.tsa.forecasting.theta import ThetaModel

import l96exp
from l96exp.data.windows import Segment
from l96exp.evaluation.baselines import Baselines
from l96exp.models import get_default_model
from l96exp.models.auto import Auto
from l96exp.models.auto.candidates import fit_candidates
from l96exp.models.auto.ensemble import revert_uncertain_forecasts
from l96exp.models.auto.level_shifts import remove_level_shifts
from l96exp.models.auto.smoothing import ExponentialSmoothing
from l96exp.models.auto.state_space_candidate import fit_state_space_candidate
from l96exp.models.auto.weighting import RangeWeighter
from l96exp.models.base import Task, TrainingCallback
from l96exp.models.common.analogue import NearestAnalogue
from l96exp.models.common.autoregression import Autoregression
from l96exp.models.contract import check_model
from l96exp.models.linear import Linear


def simulate_weekly_cycle(row_count, seed=0):
    return 20 + 3 * np.sin(2 * np.pi * np.arange(row_count) / 7) + 0.5 * generate_noise(row_count, seed=seed)


def build_task(series, window):
    rows = np.reshape(series, (len(series), -1))
    return Task.from_arrays(rows, rows, window)


@pytest.fixture(scope="module")
def chaotic_fit():
    case = SplitTask(simulate_logistic_map(400), window=20)
    return case, case.refit(Auto(), case.fit(Auto()))


@pytest.fixture(scope="module")
def weekly_fit():
    case = SplitTask(simulate_weekly_cycle(300), window=60, cycles=(7,))
    return case, case.fit(Auto())


def test_satisfies_the_model_contract():
    assert check_model("auto") == []


def test_is_the_default_except_on_the_lorenz96_rings():
    systems = (None, "lorenz63", "kuramoto_sivashinsky", "lorenz96", "two_scale")
    assert [get_default_model(system) for system in systems] == ["auto"] * 3 + ["lstm"] * 2


def test_selects_kernel_for_chaos(chaotic_fit):
    case, fitted = chaotic_fit
    assert fitted.get_fit_info()["chosen"] == "kernel"
    assert fitted.get_fit_info()["runner_up_error_ratio"] > 100
    assert case.compute_test_error(fitted) < 1e-4
    assert Auto().get_requirements(fitted) == ()


def test_far_forecast_of_chaos_is_climatology_while_samples_keep_their_variance(chaotic_fit):
    case, fitted = chaotic_fit
    forecast = fitted.rollout(case.get_test_windows(1)[0][:3], 100_000)
    assert np.abs(forecast[:, 1000:] - case.segment.values[: case.test_start].mean()).max() < 1e-9
    assert case.sample_path(fitted, 1000).std() == pytest.approx(1, abs=0.15)


def test_extrapolates_a_seasonal_trend():
    time = np.arange(500)
    case = SplitTask(0.02 * time + np.sin(2 * np.pi * time / 12) + 0.2 * generate_noise(500), window=100, cycles=(12,))
    fitted = case.fit(Auto())
    assert case.compute_test_error(fitted, 8) * case.scale < 0.2
    forecast = case.mean + case.scale * fitted.rollout(case.segment.values[None, -100:], 5000)
    assert forecast[0, -12:].mean() == pytest.approx(0.02 * 5494, rel=0.05)


def test_stays_close_to_linear_on_short_linear_series():
    ratios = []
    for seed in range(5):
        series = lfilter([1], [1, -0.7], generate_noise(2000, seed=seed))
        case = SplitTask(series[:200], window=30, leads=4)
        case.segment = Segment.from_values((series[:, None] - case.mean) / case.scale)  # 1,800 more test rows
        ratios.append(case.compute_test_error(case.fit(Auto()), 4) / case.compute_test_error(case.fit(Linear()), 4))
    assert np.median(ratios) < 1.03
    assert np.mean(ratios) < 1.05  # on one sample in five, the backtest favors exponential smoothing


@pytest.mark.parametrize("targets", [[0], [1], [0, 1]], ids=str)
def test_weights_follow_each_target_channel(targets):
    trend = np.arange(300) + 0.5 * generate_noise(300)
    case = SplitTask(
        np.column_stack([simulate_logistic_map(300), trend]), window=10, leads=2, targets=np.array(targets)
    )
    assert case.compute_test_error(case.fit(Auto())) < 0.05


def test_matches_the_autoregression_on_a_leading_indicator():
    channels = generate_noise(606, 4)
    channels[6:, 0] = channels[:-6, 1] + 0.1 * channels[6:, 0]
    case = SplitTask(channels[6:], window=12, leads=4, targets=np.array([0]))
    assert case.compute_test_error(case.fit(Auto()), 4) < 1.02 * case.compute_test_error(
        Autoregression.fit_best_order(case.task), 4
    )


@pytest.mark.parametrize("shift", [-40, 4, 130])
@pytest.mark.parametrize("age", [3, 10, 40, 60])
def test_forecast_follows_a_level_shift_in_the_history(weekly_fit, shift, age):
    case, fitted = weekly_fit
    history, truth = case.get_test_windows(14)
    history[:, -age:] += shift / case.scale
    truth = truth + shift / case.scale
    naive_errors = [np.abs(np.tile(history[:, -period:], (1, 14 // period, 1)) - truth).mean() for period in (1, 7)]
    assert np.abs(fitted.rollout(history, 14) - truth).mean() < min(naive_errors)


@pytest.mark.parametrize("age", [2, 3, 10])
def test_outlier_is_not_detected_as_level_shift(weekly_fit, age):
    case, fitted = weekly_fit
    history = case.get_test_windows(1)[0]
    history[:, -age] += 15 / case.scale
    assert not fitted.shift_filter.adjust_history(history)[1].any()


def test_an_earlier_level_shift_does_not_hide_a_later_one():
    series = generate_noise(400) + 30 * (np.arange(400) >= 100)
    _, shift_filter = remove_level_shifts(SplitTask(series, window=40).task)
    history = SplitTask(series + 6 * (np.arange(400) >= 395), window=40).segment.values[None, -40:]
    assert shift_filter.adjust_history(history)[1].item() * series[:280].std() == pytest.approx(6, abs=1.5)


def test_refit_follows_a_level_shift_in_the_test_rows():
    series = simulate_weekly_cycle(174) + 25 * (np.arange(174) >= 148)
    forecast = l96exp.train(data=series[:160], track=False).model.forecast(series[:160], horizon=14)
    assert np.abs(forecast["x0"] - series[160:]).mean() < 0.6


def test_refit_rejects_shifts_that_the_nonlinear_model_explains(chaotic_fit):
    case, fitted = chaotic_fit
    shift_filter = fitted.shift_filter
    sensitive = replace(shift_filter, critical_values=np.ones_like(shift_filter.critical_values), min_size=np.zeros(1))
    assert sensitive.adjust_segment(case.segment) is not case.segment
    assert case.compute_test_error(case.refit(Auto(), replace(fitted, shift_filter=sensitive))) < 1e-4


def test_continues_a_cycle_after_a_dropout_that_fills_the_validation_rows():
    series = 500 + 50 * np.sin(2 * np.pi * np.arange(420) / 20) + generate_noise(420)
    series[260:380] = 0
    forecast = l96exp.train(data=series[:400], track=False).model.forecast(series[:400], horizon=20)
    assert np.abs(forecast["x0"] - series[400:]).mean() < 5


def test_long_random_walk_is_forecast_as_well_as_by_persistence():
    case = SplitTask(np.cumsum(generate_noise(4000)), window=800)
    fitted, (history, truth) = case.fit(Auto()), case.get_test_windows(8)
    assert np.abs(fitted.rollout(history + 100, 8) - 100 - truth).mean() < 1.02 * np.abs(history[:, -1:] - truth).mean()


def test_forecasts_chaos_from_fifty_rows():
    series = simulate_logistic_map(53)
    forecast = l96exp.train(data=series[:50], track=False).model.forecast(series[:50], horizon=3)
    assert forecast["x0"].to_numpy() == pytest.approx(series[50:], abs=0.01)


def test_theta_component_matches_statsmodels():
    series = np.cumsum(0.5 + 0.5 * generate_noise(200)) + generate_noise(200, seed=1)
    smoothing = ExponentialSmoothing.fit(build_task(series, window=50))
    levels, trends, _ = smoothing._filter(series[None, -smoothing.window :, None])
    expected = ThetaModel(series, deseasonalize=False).fit().forecast(10).to_numpy()
    assert levels[0].item() + trends[0].item() * np.arange(1, 11) == pytest.approx(expected, abs=0.1)


def test_smoothing_infers_the_seasonal_phase_of_any_history():
    pattern = np.tile(3 * generate_noise(12, seed=1), 13)
    series = pattern + 0.3 * generate_noise(len(pattern))
    smoothing = ExponentialSmoothing.fit(build_task(series[:96], window=12))
    origins = np.arange(120, 132)
    forecast = smoothing.rollout(Segment.from_values(series[:, None] + 50).get_inputs(origins, 12), 24)
    assert np.abs(forecast[..., 0] - 50 - pattern[origins[:, None] + np.arange(24)]).mean() < 0.25


def test_weights_switch_to_baseline_at_error_crossover():
    names, truth = ["linear", "climatology", "persistence", "seasonal_naive"], np.zeros((200, 100, 1))
    error_scales = np.array([np.linspace(0.1, 4, 100), *np.full((3, 100), [[5], [6], [1]])])
    weighter = RangeWeighter(names, build_task(generate_noise(5000), window=1), 1000, np.array([False]))
    weighter.add_backtest(generate_noise(4, 200, 100, 1) * error_scales[:, None, :, None], truth)
    leads, weights = weighter.extrapolate_weights()
    assert (weights[0, leads < 10] == 1).all()
    assert (weights[3, leads > 50] > 0.95).all()


def test_climatology_gets_no_weight_on_a_long_drifting_series():
    names = ["linear", "climatology", "persistence"]
    weighter = RangeWeighter(names, build_task(generate_noise(5000), window=1), 1000, np.array([True]))
    weighter.add_backtest(generate_noise(3, 50, 20, 1), np.zeros((50, 20, 1)))
    weights = weighter.extrapolate_weights()[1]
    assert not weights[1].any()
    assert weights.sum(axis=0) == pytest.approx(1)


def test_a_model_keeps_its_weight_while_some_of_its_forecasts_are_valid():
    truth, other_trajectory = generate_noise(2, 300, 200, 1)
    is_valid = (np.arange(300) % 3 == 0)[:, None, None] | (np.arange(200) < 20)[:, None]
    kernel = np.where(is_valid, truth + 0.15 * generate_noise(300, 200, 1, seed=1).clip(-3, 3), other_trajectory)
    names = ["kernel", "climatology", "persistence"]
    weighter = RangeWeighter(names, build_task(generate_noise(5000), window=1), 1000, np.array([False]))
    weighter.add_backtest(np.array([kernel, 0 * truth, other_trajectory]), truth)
    leads, weights = weighter.extrapolate_weights()
    assert (weights[0, leads < 200] == 1).all()
    assert (weights[1, leads > 1000] == 1).all()


@pytest.mark.parametrize(("error_ratio", "expected_weight"), [(0.9, 0), (0.4, 1)])
def test_the_analogue_gets_weight_only_where_it_is_clearly_best(error_ratio, expected_weight):
    names, errors = ["kernel", "analogue", "climatology", "persistence"], generate_noise(200, 4, 1)
    weighter = RangeWeighter(names, build_task(generate_noise(5000), window=1), 1000, np.array([False]))
    weighter.add_backtest(np.multiply.outer([0.1, 0.1 * error_ratio, 1, 2], errors), 0 * errors)
    assert weighter.ranges[-1].weights[1].item() == expected_weight


def test_each_forecast_reverts_to_the_mean_once_its_members_disagree():
    members = np.ones((3, 2, 100, 1))
    members[:, 1, 40:60] += np.array([-1, 0, 1])[:, None, None]
    forecast = revert_uncertain_forecasts(members, spread_steps=10)[..., 0]
    assert (forecast[0] == 1).all()
    assert (forecast[1, :40] == 1).all()
    assert (forecast[1, 50:] == 0).all()


@pytest.mark.parametrize("coefficient", [0.8, 1.0])
def test_state_space_is_not_fitted_to_a_stochastic_series(coefficient):
    case = SplitTask(lfilter([1], [1, -coefficient], generate_noise(3000)), window=100)
    assert fit_state_space_candidate(case.task, 0, TrainingCallback()) is None


@pytest.mark.slow
def test_state_space_forecasts_noisy_chaos_and_provides_the_dynamics():
    states = simulate_lorenz63(2000, 0.04)
    case = SplitTask(states + 0.05 * states.std(axis=0) * generate_noise(2000, 3), window=200)
    fitted = Auto().load(Auto().save(case.fit(Auto())), Auto.version)
    assert fitted.candidates[0].name == "state_space"
    assert fitted.combination.summary_weights[0] > 0.9
    estimate = fitted.dynamics.smooth_states(case.segment.values[-300:]).means[:, :3]
    assert np.abs(estimate - (states[-300:] - case.mean) / case.scale).mean() < 0.02  # half the noise


def test_nearest_analogue_copies_what_followed_the_most_similar_window():
    case = SplitTask(simulate_logistic_map(600), window=10, leads=2)
    analogue, history = NearestAnalogue.fit(case.task), case.get_test_windows(1)[0]
    rows, origins = case.task.train[:, 0], np.arange(analogue.window, len(case.task.train) - analogue.block_size + 1)
    distances = np.linalg.norm(history[:, None, -analogue.lags, 0] - rows[origins[:, None] - analogue.lags], axis=2)
    expected = rows[origins[distances.argmin(axis=1), None] + np.arange(5)]
    assert np.array_equal(analogue.rollout(history, 5)[..., 0], expected)


def test_nearest_analogue_selects_a_window_that_identifies_the_phase():
    pattern = np.tile(np.r_[np.zeros(10), 1, np.zeros(10), -1], 20)  # up to ten rows do not tell the phase
    case = SplitTask(pattern, window=40)
    history, truth = case.get_test_windows(50)
    assert NearestAnalogue.fit(case.task).rollout(history, 50) == pytest.approx(truth)


def test_nearest_analogue_never_copies_excluded_rows():
    task = build_task(generate_noise(300), window=5)
    analogue = NearestAnalogue.fit(task).refit(task, excluded=(100, 200))
    forecast = analogue.rollout(task.training_segment.get_inputs(np.arange(100, 200), 5), 100)
    assert np.isin(forecast, np.delete(task.train, np.arange(100, 200))).all()


def test_nearest_analogue_is_a_baseline_in_the_units_of_the_data():
    case = SplitTask(50 + 10 * simulate_logistic_map(600), window=10, leads=1)
    history, truth = (case.mean + case.scale * values for values in case.get_test_windows(1))
    forecast = Baselines(case.task, case.mean, case.scale).forecast(history, 1)["analogue"]
    assert np.abs(forecast - truth).mean() < 0.1


def test_skill_from_an_exogenous_input_does_not_decay():
    inputs = np.repeat(generate_noise(200), 10)
    series = np.column_stack([lfilter([1], [1, -0.6], inputs) + 0.05 * generate_noise(2000, seed=1), inputs])
    case = SplitTask(series[:300], window=8, leads=4, targets=np.array([0]), exogenous=(1,))
    fitted, rows = Auto().load(Auto().save(case.fit(Auto())), Auto.version), (series - case.mean) / case.scale
    forecast = fitted.rollout(rows[None, 292:300], 1700, future=rows[None, 300:, 1:])
    assert np.abs(forecast[0, :, 0] - rows[300:, 0]).mean() * case.scale[0] < 0.06


@pytest.mark.parametrize("noise_std", [1, 1e-5], ids=["Cholesky", "QR"])
def test_autoregression_matches_statsmodels_in_each_channel(noise_std):
    series = np.sin(np.arange(200)[:, None] / [3, 5]) + noise_std * generate_noise(200, 2)
    fitted = Autoregression.fit_univariate(build_task(series, window=4), 4)
    for channel in range(2):
        expected = AutoReg(series[:, channel], 4).fit()
        assert fitted.weights[:, channel, 0] == pytest.approx(expected.params[1:], rel=1e-7)
        assert fitted.noise[channel] ** 2 == pytest.approx(expected.sigma2, rel=1e-7, abs=0)


def test_baseline_order_is_selected_before_the_refit_on_validation_rows():
    series = lfilter([1], [1, -0.6], generate_noise(120))[:, None]
    task = Task.from_arrays(series[:60], series[45:], 15, leads=4)
    refitted = Baselines(task, np.zeros(1), np.ones(1), build_task(series, window=15)).autoregression
    assert refitted.order == Autoregression.fit_best_order(task).order
    expected = AutoReg(series, refitted.order).fit().params
    assert np.r_[refitted.intercept, refitted.weights.ravel()] == pytest.approx(expected)


@pytest.mark.slow
def test_a_network_parameter_makes_delay_net_a_candidate():
    case = SplitTask(simulate_logistic_map(1500), window=2, leads=2)
    models = Auto(), Auto(width=32, train_steps=60)
    default_names, names = (
        {candidate.name for candidate in fit_candidates(model.get_parameters(), case.task, 0, TrainingCallback())}
        for model in models
    )
    assert names - default_names == {"delay_net"}
    fitted = case.fit(models[1])
    assert Auto().get_requirements(fitted) == ()
    assert not any(name.startswith("delay_net") for name in Auto().save(fitted))
