"""The ops in float64 NumPy, written from their definitions, and what the tests share."""

import math

import ml_dtypes
import numpy as np

bf16, e4m3, e5m2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def maker(seed=0):
    rng = np.random.default_rng(seed)

    def make(*shape, dtype=np.float32):
        if np.issubdtype(dtype, np.integer):
            limits = np.iinfo(dtype)
            return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        return np.asarray(rng.standard_normal(shape)).astype(dtype)

    return make


def wide(*arrays):
    return [np.asarray(x).astype(np.float64) for x in arrays]


def assert_close(got, want, dtype, roundings=None):
    """Assert an error of at most `roundings` roundings of the largest value to `dtype`.

    The default is two, or as many as a sum in its own type would make.
    """
    assert type(got) is np.ndarray
    assert (got.dtype, got.shape) == (np.dtype(dtype), np.shape(want))
    roundings = roundings or (2 if got.itemsize < 4 else 32)
    bound = roundings * float(ml_dtypes.finfo(dtype).eps) / 2 * np.abs(want).max(initial=0)
    np.testing.assert_allclose(got.astype(np.float64), want, rtol=0, atol=bound)


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}


class Convolution:
    """One geometry. The convolution and its gradients visit the same slices of the padded image."""

    def __init__(self, x_shape, w_shape, stride=1, padding=0, dilation=1, groups=1):
        stride, self.padding, dilation = (
            np.broadcast_to(n, 2) for n in (stride, padding, dilation)
        )
        padded = np.add(x_shape[1:3], 2 * self.padding)
        size = (padded - dilation * (np.array(w_shape[1:3]) - 1) - 1) // stride + 1
        self.w_shape, self.y_shape = w_shape, (x_shape[0], *map(int, size), w_shape[0])
        self.groups = groups
        self.padded = (x_shape[0], *padded, x_shape[3])
        self.inner = (slice(None), *map(slice, self.padding, self.padding + x_shape[1:3]))
        self.taps = {
            tap: (slice(None), *map(slice, dilation * tap, dilation * tap + size * stride, stride))
            for tap in np.ndindex(w_shape[1:3])
        }

    def _pad(self, x):
        padded = np.zeros(self.padded)
        padded[self.inner] = x
        return padded

    def _dense(self, w):
        """Return the filters over all the channels, with zeros outside their groups."""
        return np.tile(wide(w)[0], self.groups) * self._own()

    def _own(self):
        filters, _, _, channels = self.w_shape
        return np.kron(np.eye(self.groups), np.ones((filters // self.groups, channels)))[
            :, None, None
        ]

    def forward(self, x, w):
        x, w = self._pad(x), self._dense(w)
        return sum(x[at] @ w[:, r, s].T for (r, s), at in self.taps.items())

    def dgrad(self, dy, w):
        dx, [dy], w = np.zeros(self.padded), wide(dy), self._dense(w)
        for (r, s), at in self.taps.items():
            dx[at] += dy @ w[:, r, s]
        return dx[self.inner]

    def wgrad(self, x, dy):
        dw, x, [dy] = np.zeros((*self.w_shape[:3], x.shape[3])), self._pad(x), wide(dy)
        for (r, s), at in self.taps.items():
            dw[:, r, s] = np.einsum("npqk,npqc->kc", dy, x[at])
        return (dw * self._own()).reshape(*self.w_shape[:3], self.groups, self.w_shape[3]).sum(3)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def softmax_backward(grad, y, axis=-1):
    return y * (grad - (grad * y).sum(axis, keepdims=True))


def attention(grad, q, k, v, causal=False, scale=None, mask=True, bias=None):
    """Return the result, and the gradients of q, k, v and any bias."""
    grad, q, k, v = wide(grad, q, k, v)
    scale, group = scale or q.shape[3] ** -0.5, q.shape[1] // k.shape[1]
    keys, values = k.repeat(group, 1), v.repeat(group, 1)
    scores = q @ keys.swapaxes(2, 3) * scale + (0 if bias is None else wide(bias)[0])
    if causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    scores = np.where(mask, scores, -np.inf)
    blind = (scores == -np.inf).all(3, keepdims=True)
    weights = softmax(np.where(blind, 0, scores)) * ~blind
    dscores = softmax_backward(grad @ values.swapaxes(2, 3), weights)
    slopes = dscores * scale
    dk, dv = (
        x.reshape(*k.shape[:2], group, *x.shape[2:]).sum(2)
        for x in (slopes.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ grad)
    )
    found = weights @ values, slopes @ keys, dk, dv
    if bias is None:
        return found
    shared = [axis for axis, n in enumerate(np.array(bias, ndmin=4).shape) if n == 1]
    return *found, dscores.sum(tuple(shared)).reshape(bias.shape)


def norm(grad, x, weight, bias, eps, center):
    """Return the result, and the gradients of x, weight and bias."""
    grad, x, weight, bias = wide(grad, x, weight, bias)

    def mean(values):
        return values.mean(-1, keepdims=True)

    shifted = x - center * mean(x)
    deviation = np.sqrt(mean(shifted**2) + eps)
    normal, slope, rows = shifted / deviation, grad * weight, tuple(range(x.ndim - 1))
    dx = (slope - center * mean(slope) - normal * mean(slope * normal)) / deviation
    return normal * weight + bias, dx, (grad * normal).sum(rows), grad.sum(rows)


def cross_entropy(grad, logits, labels, ignore_index, reduction):
    """Return the loss, and the gradient of the logits."""
    grad, logits = wide(grad, logits)
    counts, weights = labels != ignore_index, softmax(logits)
    chosen = (labels[..., None] == np.arange(logits.shape[-1])) & counts[..., None]
    losses = -np.log(np.where(chosen, weights, 1)).sum(-1)
    divisor = counts.sum() if reduction == "mean" else 1
    dlogits = (weights - chosen) * (counts * grad / divisor)[..., None]
    return losses if reduction == "none" else losses.sum() / divisor, dlogits
