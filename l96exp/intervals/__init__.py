"""Prediction intervals by weighted split conformal prediction on scale-normalized errors. See docs/intervals.md."""
