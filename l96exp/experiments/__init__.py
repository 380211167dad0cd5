"""Whole experiments on arrays in memory, with no store: training a model, the information limit and the burst law."""
