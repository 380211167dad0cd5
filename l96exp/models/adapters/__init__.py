"""Adapters that turn a user-defined class, scikit-learn regressor or Keras builder into a `Model`."""
