"""Scoring a forecaster: metrics, their floors, baselines, bands and the objective."""
