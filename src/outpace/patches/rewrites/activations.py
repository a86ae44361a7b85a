"""Hand-written activations become native ones."""

import functools
import math

import numpy as np
from scipy import special

from outpace.diagnose.profile import Scene
from outpace.patches.rewrites.formulas import Formula, replace_formulas
from outpace.patches.rewrites.rewrite import Rewrite

_X = np.linspace(-6, 6, 50)
_NATIVE = {
    ("gelu",): _X * special.ndtr(_X),
    ("gelu", 'approximate="tanh"'): _X / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3))),
    ("silu",): _X * special.expit(_X),
    ("mish",): _X * np.tanh(np.logaddexp(0, _X)),
}


def _recognise(formula: Formula, scene: Scene) -> tuple[str, list[str]] | None:
    x, *others = formula.leaves
    for (name, *options), expected in () if others else _NATIVE.items():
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
