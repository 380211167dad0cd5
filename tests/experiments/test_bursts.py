"""The burst law's experiment, on a system whose exponents are known."""

import numpy as np
import pytest

import l96exp


@pytest.mark.slow
def test_estimation_error_follows_the_parameter_count_on_an_ar_process():
    table = l96exp.bursts(preset="smoke", degree="1,2", seeds=12).table
    rows = table[table["system"] == "AR(2)"]
    assert rows["law"].tolist() == [0.5, -0.5, 1, -0.5]
    np.testing.assert_allclose(rows["exponent"], rows["exact_count"], atol=0.2)
