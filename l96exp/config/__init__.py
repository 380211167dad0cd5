"""Flat command parameters: their validation, and the builders that turn them into objects."""
