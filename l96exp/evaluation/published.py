"""The results of Wang (2023) on Lorenz 96 with N = 40, F = 8 and dt = 0.01, for comparison."""

from collections.abc import Mapping

_COLUMNS = (
    "pointwise_error",
    "kl_divergence",
    "hist_diff_mean",
    "hist_diff_min",
    "hist_diff_max",
    "approx_entropy_error",
)

# Table 4.2: the chosen window and its metrics at each s.
BY_SPARSITY = {
    s: dict(zip(("t_l", *_COLUMNS), row))
    for s, row in {
        1: (5, 4.0952, 0.0071, 0.0379, 0.0203, 0.0633, 0.0551),
        2: (5, 4.3646, 0.0380, 0.0864, 0.0287, 0.1489, 0.0970),
        3: (11, 4.3477, 0.0277, 0.0706, 0.0428, 0.1207, 0.1768),
        4: (19, 4.5298, 0.1237, 0.1791, 0.0770, 0.2704, 0.3603),
        5: (34, 4.9963, 0.1257, 0.1745, 0.1150, 0.2876, 0.2541),
        6: (47, 4.3806, 0.1451, 0.2260, 0.1872, 0.2459, 0.1347),
    }.items()
}

# Table 4.1: every window tried at s = 1.
BY_WINDOW = {
    t_l: dict(zip(_COLUMNS, row))
    for t_l, row in {
        3: (3.0101, 7.6751, 0.8994, 0.8406, 0.9502, 0.9132),
        4: (3.3263, 2.0117, 0.5677, 0.5075, 0.6373, 0.177),
        5: (4.0952, 0.0071, 0.0379, 0.0203, 0.0633, 0.0551),
        6: (4.2146, 7.1802, 0.962, 0.9502, 0.9696, 0.9981),
        7: (5.4116, 3.4508, 0.6165, 0.3209, 0.9862, 0.8827),
        8: (4.2438, 6.99, 0.9606, 0.9442, 0.9896, 0.9998),
        9: (6.1262, 7.1326, 0.9732, 0.9408, 0.9988, 0.9991),
        10: (3.9356, 0.6126, 0.3213, 0.1436, 0.5447, 0.1342),
        11: (5.6605, 3.1674, 0.9007, 0.8069, 0.9563, 0.947),
        12: (3.9945, 5.1344, 0.7654, 0.5484, 0.8798, 0.1729),
        13: (5.0146, 6.9434, 0.9659, 0.9419, 0.9977, 0.9998),
        14: (4.2583, 1.0493, 0.4133, 0.261, 0.5714, 0.1002),
        15: (5.0195, 6.5941, 0.9669, 0.9412, 0.9887, 0.9999),
    }.items()
}

RING_SIZE = 40
_SYSTEM_PARAMETERS = {"system": "lorenz96", "n": RING_SIZE, "forcing": 8, "dt": 0.01, "noise": 0, "pattern": "strided"}
TEST_STEPS = 50_000


def matches_thesis_system(parameters: Mapping[str, object]) -> bool:
    """Return whether resolved parameters describe the system of the thesis, so that windows are comparable."""
    return not parameters.get("data") and all(
        parameters.get(name) == value for name, value in _SYSTEM_PARAMETERS.items()
    )


def matches_thesis_test(parameters: Mapping[str, object]) -> bool:
    """Return whether the test length matches too, so that long-run metrics are comparable."""
    return matches_thesis_system(parameters) and parameters.get("test_steps") == TEST_STEPS
