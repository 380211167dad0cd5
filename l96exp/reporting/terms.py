"""The glossary terms, whose definitions a page shows where each is first used."""

import re
from collections.abc import Iterable

TERMS = {
    "window": "the number of past rows or samples that the model reads to make a forecast; the parameter t_l",
    "sparsity": "one variable in s is observed, and the others stay hidden",
    "valid time": "how long a forecast holds: until its error first exceeds half a standard deviation of the data",
    "Lyapunov time": "the inverse of the leading Lyapunov exponent: the e-folding time of small errors",
    "baseline": "a simple forecast that a model must beat: persistence, climatology, seasonal naive "
    "or linear autoregression",
    "90% interval": "the 5% to 95% quantiles of a bootstrap; for a recommended window, they predict a repeat's",
    "band": "a prediction interval; the 90% band should contain nine true values in ten",
    "floor": "the noise floor of a metric: what a perfect model would score on a test of this length",
    "objective": "the score that ranks the fits, from forecast error, gain, valid time and long-run statistics; "
    "lower is better",
    "gain": "the relative reduction of the forecast error of the better of persistence and climatology",
    "optimal filter": "a Kalman filter with the true equations, linearized about the true trajectory",
    "tolerance": "how much worse than the best an objective may be and still count as equal; 0.05 is about 5%",
    "plateau": "the windows that do as well as the best, within the tolerance",
    "seed": "one repeat of a fit, with other training data and other random numbers",
    "rollout": "a free run of the model on its own output",
    "long-run statistics": "the histogram, entropy and autocorrelation of a long model run, against the truth's",
    "information limit": "the fewest samples from which a linearized Kalman filter recovers the hidden state",
    "decorrelation time": "the lag at which the autocorrelation falls below 0.1",
    "thesis": "Wang (2023), which asked the same question of an LSTM on Lorenz 96",
}
_PATTERNS = {term: rf"\b{term}s?\b" for term in TERMS} | {
    "sparsity": r"\bsparsit(y|ies)\b|\bs = \d",
    "valid time": r"\bvalid[ _]time|\bforecasts? holds?\b",
}


def find_definitions(texts: Iterable[str], known: Iterable[str] = ()) -> dict[str, str]:
    """Return the definitions of the terms in `texts`, and recursively in those definitions, except `known` ones."""
    text, skipped = "\n".join(texts), set(known)
    definitions = {
        term: TERMS[term]
        for term, pattern in _PATTERNS.items()
        if term not in skipped and re.search(pattern, text, re.IGNORECASE)
    }
    return definitions | find_definitions(definitions.values(), skipped | definitions.keys()) if definitions else {}
