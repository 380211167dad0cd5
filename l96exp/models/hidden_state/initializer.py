"""The state initializer: a network that gives the smoother's prior, trained on simulations of the learned equation.

One network serves every unobserved span, the hidden sites between two observed ones. From the recent history of the
four observed sites around a span, it predicts a mean and a standard deviation for the span's sites at each node.
"""

import functools
from dataclasses import dataclass

import numpy as np
from scipy.fft import dct
from scipy.linalg import toeplitz

from l96exp.arrays import Array
from l96exp.models.hidden_state.network import apply_network
from l96exp.packing import stored_as

# Values are in climatological standard deviations.
_INPUT_OFFSETS = np.arange(-1, 3)  # the input channels, counted from the one before the span
_MAX_PREDICTED_SITES = 9  # in each span; the others get the climatological prior
_MIN_NOISE_STD = 1e-3  # keeps the encoder's covariance matrices well conditioned
_FEATURE_BOUND = 6  # features saturate smoothly at this value
_WINDOW_OVERLAP = 6  # a node of a long history lies in about this many input windows


@dataclass(frozen=True)
class HistoryEncoder:
    """A Wiener filter from one site's noisy history to its whitened low-frequency cosine components."""

    autocorrelation: Array  # (samples in the network's input window,)
    component_count: int = stored_as("components")

    def build_matrix(self, sample_count: int, noise_std: float) -> Array:
        """Return the filter for the last `sample_count` samples, shape (sample_count, component_count)."""
        covariance = toeplitz(self.autocorrelation)
        cosines = dct(np.eye(len(covariance)), norm="ortho", axis=0)[: self.component_count].T
        # Cholesky whitening orthogonalizes each component against the lower frequencies.
        factor = np.linalg.cholesky(cosines.T @ covariance @ cosines + _MIN_NOISE_STD**2 * np.eye(self.component_count))
        noise_covariance = max(noise_std, _MIN_NOISE_STD) ** 2 * np.eye(sample_count)
        cross_covariance = covariance[-sample_count:] @ np.linalg.solve(factor, cosines.T).T
        return np.linalg.solve(covariance[-sample_count:, -sample_count:] + noise_covariance, cross_covariance)


@dataclass(frozen=True)
class UnobservedSpans:
    """The geometry of the unobserved spans. One span, possibly empty, follows each observed site."""

    sites: Array
    ring_size: int

    @property
    def sizes(self) -> Array:
        """The number of hidden sites in each span, shape (spans,)."""
        return np.diff(self.sites, append=self.sites[0] + self.ring_size) - 1

    @property
    def input_channels(self) -> Array:
        """The observed channels that the network reads, shape (spans, 4)."""
        return (np.arange(len(self.sites))[:, None] + _INPUT_OFFSETS) % len(self.sites)

    @property
    def size_features(self) -> Array:
        """The one-hot sizes of each span and its two neighbors, without constant columns: shape (spans, features)."""
        sizes = self.sizes[self.input_channels[:, :-1]]
        one_hot = (sizes[..., None] == np.unique(sizes)).reshape(len(sizes), -1)
        return one_hot[:, ~one_hot.all(axis=0)]

    @property
    def predicted_offsets(self) -> Array:
        """The predicted sites as offsets from the preceding observed site, padded with zeros: shape (spans, outputs).

        Of a span that is too wide, the sites at both ends are predicted.
        """
        width = min(self.sizes.max(), _MAX_PREDICTED_SITES)
        offsets, sizes = np.arange(1, width + 1), self.sizes[:, None]
        return (offsets + (offsets > width // 2) * np.maximum(sizes - width, 0)) * (offsets <= sizes)


@dataclass(frozen=True)
class StateInitializer:
    """The trained network. Its input window covers `node_count` nodes."""

    encoder: HistoryEncoder = stored_as("reader")
    node_count: int = stored_as("nodes")
    weights: tuple[Array, ...] = stored_as("layers")

    def predict_nodes(
        self, history: Array, spans: UnobservedSpans, interval: int, noise_std: float
    ) -> tuple[Array, Array]:
        """Predict the hidden sites at every node. Overlapping windows are averaged by their squared precision.

        Args:
            history: Shape (samples, observed sites). Its last sample is the last node.
            spans: The geometry of the observed sites.
            interval: The number of samples between nodes.
            noise_std: The observation noise.

        Returns:
            The means and the variances, each of shape (nodes, ring size). A site that is not predicted gets 0 and 1.
        """
        total, width = -(-(len(history) - 1) // interval) + 1, self.node_count
        ends = np.unique(np.append(np.arange(total, width, -max(1, width // _WINDOW_OVERLAP)), min(total, width)))
        # The first `width` rows are padding for the nodes before a short history.
        weight_sums, weighted_means = np.zeros((2, total + width, spans.ring_size))
        window_counts, is_predicted = np.zeros((total + width, 1)), spans.predicted_offsets > 0
        sites = ((spans.sites[:, None] + spans.predicted_offsets) % spans.ring_size)[is_predicted]
        full_length = len(self.encoder.autocorrelation)
        windows = [history[: len(history) - (total - end) * interval][-full_length:] for end in ends]
        components = np.array([window.T @ self._get_encoder_matrix(len(window), noise_std) for window in windows])
        inputs = build_inputs(
            components[:, spans.input_channels].reshape(len(ends) * len(spans.sites), -1),
            np.tile(spans.size_features, (len(ends), 1)),
            np.repeat([len(window) / full_length for window in windows], len(spans.sites)),
        )
        outputs = np.reshape(apply_network(self.weights, inputs), (2, len(ends), len(spans.sites), width, -1))
        for end, (means, log_stds) in zip(ends, outputs.transpose(1, 0, 3, 2, 4)[..., is_predicted]):
            weights = np.exp(-4 * log_stds)
            weight_sums[end : end + width, sites] += weights
            weighted_means[end : end + width, sites] += weights * means
            window_counts[end : end + width] += 1
        normalizers = np.where(weight_sums > 0, weight_sums, window_counts)[width:]
        return weighted_means[width:] / normalizers, np.sqrt(window_counts[width:] / normalizers)

    def _get_encoder_matrix(self, sample_count: int, noise_std: float) -> Array:
        """The encoder's matrix. The last one for each `sample_count` is cached."""
        cached_std, matrix = self._encoder_matrices.get(sample_count, (None, np.empty(0)))
        if cached_std != noise_std:
            matrix = self.encoder.build_matrix(sample_count, noise_std)
            self._encoder_matrices[sample_count] = noise_std, matrix
        return matrix

    @functools.cached_property
    def _encoder_matrices(self) -> dict[int, tuple[float, Array]]:
        return {}


def build_inputs(components: Array, size_features: Array, window_fractions: Array) -> Array:
    """Return a float32 row for each span: its encoded histories, its geometry and the window's filled fraction."""
    bounded = components / np.sqrt(1 + np.square(components / _FEATURE_BOUND))
    return np.column_stack([bounded, size_features, window_fractions, np.log(window_fractions)]).astype(np.float32)
