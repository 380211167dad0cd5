"""Kalman filtering and smoothing for any dynamics with a Jacobian."""
