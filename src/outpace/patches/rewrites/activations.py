"""Replaces hand-written activation functions with native ones."""

import functools
import math

import numpy as np
from scipy import special

from outpace.diagnose.profile import Scene
from outpace.patches.rewrites.formulas import Formula, replace_formulas
from outpace.patches.rewrites.rewrite import Rewrite

_X = np.linspace(-6, 6, 50)
_TANH_GELU = _X / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3)))
_NATIVE = {
    ("gelu",): _X * special.ndtr(_X),
    ("gelu", 'approximate="tanh"'): _TANH_GELU,
    ("silu",): _X * special.expit(_X),
    ("mish",): _X * np.tanh(np.logaddexp(0, _X)),
}


def _recognise(formula: Formula, scene: Scene) -> tuple[str, list[str]] | None:
    x, *others = formula.leaves
    if others:
        return None
    for (name, *options), expected in _NATIVE.items():
        if formula.equals({x: _X}, expected):
            return name, [x, *options]
    return None


NATIVE_ACTIVATIONS = Rewrite(
    "native_activations",
    "Use native activation functions",
    functools.partial(replace_formulas, _recognise),
    lambda scene, share: 0.6 * share,
    mechanism="native_activations",
)
