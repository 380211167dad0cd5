"""From a DataFrame to a window and a forecast, with a scikit-learn regressor. Nothing is written to disk."""

import numpy as np
import pandas as pd
from sklearn.neighbors import KNeighborsRegressor

import l96exp

# A population that depends on its size one and two seasons ago.
sizes = [0.1, 0.2]
for _ in range(1000):
    sizes.append(1 - 1.4 * sizes[-1] ** 2 + 0.3 * sizes[-2])
frame = pd.DataFrame({"size": np.array(sizes)}, index=pd.date_range("2020-01-01", periods=len(sizes)))

result = l96exp.search(data=frame, model=KNeighborsRegressor(3), track=False)
print(result)
assert result.model  # a search over several sparsities has no single model
print(result.model.forecast(frame, horizon=24))
