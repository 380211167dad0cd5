"""Datasets from simulations and measurements: observation patterns, splitting, preprocessing and windows."""
