"""Objectives of a window and a seed whose plateau is known."""

import numpy as np


def compute_unimodal_objective(window, optimal_window=20):
    """Return an objective that is within 0.05 of its minimum from 0.95 to 1.65 times `optimal_window`."""
    return max(np.log(optimal_window / window), 0.1 * np.log(window / optimal_window))


def add_noise(function, std=0.01, seed=0):
    """Return an objective of a window and a seed index, with a seed effect five times the residual noise `std`."""

    def sample_normal(*key):
        return np.random.default_rng([seed, *key]).normal()

    return lambda window, index: function(window) + std * (5 * sample_normal(index) + sample_normal(window, index))
