import pytest

from l96exp.data.simulated import apply_system_defaults, simulate_dataset
from l96exp.evaluation.evaluator import Evaluator
from l96exp.parameters.groups import ScoringParams, Simulation


@pytest.mark.parametrize(
    ("n", "test_steps", "expected"), [(40, None, 50_000), (400, None, 6250), (400, 50_000, 50_000)]
)
def test_default_test_steps_shrink_with_ring_size(n, test_steps, expected):
    assert apply_system_defaults(Simulation(n=n, test_steps=test_steps)).test_steps == expected


@pytest.mark.parametrize(("n", "starts", "expected"), [(40, None, 200), (168, None, 50), (168, 120, 120)])
def test_default_origin_count_shrinks_with_channel_count(n, starts, expected):
    dataset = simulate_dataset(Simulation(n=n, s=1, steps=500, test_steps=1000))
    assert len(Evaluator(dataset, "test", ScoringParams(starts=starts)).origins) == expected
