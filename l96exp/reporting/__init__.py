"""Text summaries, tables, figures, scaling-law fits and the HTML report."""
