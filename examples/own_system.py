"""A user-defined system: Rössler's hyperchaotic system, of which only the first variable is observed.

From the command line, with `rhs` in a file of its own:

    mlflow run . -e train -P system=my_system.py -P start=-10,-6,0,10 -P system_params=a=0.25,b=3 -P s=4
"""

import numpy as np

import l96exp


def rhs(t: float, state: np.ndarray, a: float, b: float, c: float = 0.5, d: float = 0.05) -> list[float]:
    """dx/dt, as for SciPy's `solve_ivp`. It may use t. For a map, return the next state and set system_kind="map"."""
    x, y, z, w = state
    return [-y - z, x + a * y + w, b + x * z, -c * z + d * w]


if __name__ == "__main__":
    system = {"system": rhs, "start": [-10, -6, 0, 10], "system_params": {"a": 0.25, "b": 3}, "dt": 0.1, "s": 4}
    limit = l96exp.limit(**system).metrics["limit_t_l"]
    trained = l96exp.train(**system, t_l=int(limit), preset="smoke")
    print(trained)
    print(f"{limit:.0f} samples of x determine the full state.")
    print(f"With that window, the forecast error is {trained.metrics['forecast_error']:.3f} standard deviations.")
