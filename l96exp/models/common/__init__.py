"""Algorithms that several models share."""
