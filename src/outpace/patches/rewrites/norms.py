"""Replaces hand-written RMSNorm and LayerNorm with native ones."""

import functools
import itertools

import numpy as np

from outpace.diagnose.profile import Scene
from outpace.patches.rewrites.formulas import Formula, replace_formulas
from outpace.patches.rewrites.rewrite import Rewrite
from outpace.patches.source import dotted

_WIDTH = 5
_X, _WEIGHT, _BIAS = (np.sin(np.arange(size) ** 2 + size) for size in (6 * _WIDTH, _WIDTH, _WIDTH))


def _recognise(formula: Formula, scene: Scene) -> tuple[str, list[str]] | None:
    named = [code for code in formula.leaves if "eps" in code.lower()]
    written = {repr(value): value for value in formula.constants if 0 < value <= 0.01}
    epsilons = dict.fromkeys(named, 0.01) or written
    if len(epsilons) != 1 or not all(dotted(node) for node in formula.leaves.values()):
        return None
    ((epsilon, size),) = epsilons.items()
    has_rms = scene.torch_version >= (2, 4)
    tensors = [code for code in formula.leaves if code != epsilon]
    for x, *affine in itertools.permutations(tensors or [""]):
        if len(affine) >= 3 or not all(_is_a_weight(formula, code) for code in affine):
            continue
        names = ["layer_norm", "rms_norm"] if has_rms and len(affine) < 2 else ["layer_norm"]
        for name in names:
            if _is_norm(formula, name, x, affine, epsilon, size):
                return name, [x, f"{x}.shape[-1:]", *affine, f"eps={epsilon}"]
    return None


def _is_a_weight(formula: Formula, code: str) -> bool:
    source = formula.flow.source
    given = [source.code(value) for value in source.attribute_values(formula.leaves[code])]
    return code.startswith("self.") and all(
        "Parameter" in value or "torch." in value for value in given
    )


def _is_norm(
    formula: Formula, name: str, x: str, affine: list[str], epsilon: str, size: float
) -> bool:
    """Return whether the formula computes the named normalisation of `x`.

    Inputs as small as epsilon show where it is added. Inputs of two and of three dimensions show
    that the last dimension is the one normalised.
    """
    weight = _WEIGHT if affine else 1.0
    bias = _BIAS[::-1] if len(affine) > 1 else 0.0
    for inputs in (size**0.5 * _X.reshape(2, 3, _WIDTH), size**0.5 * _X.reshape(6, _WIDTH)):
        centred = inputs - inputs.mean(-1, keepdims=True) if name == "layer_norm" else inputs
        expected = (
            centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + size) * weight + bias
        )
        values = {x: inputs, epsilon: size, **dict(zip(affine, (weight, bias), strict=False))}
        if not formula.equals(values, expected):
            return False
    return True


NATIVE_NORMS = Rewrite(
    "native_norms",
    "Use native normalisation",
    functools.partial(replace_formulas, _recognise),
    # On CPU, `rms_norm` runs nearly the same small operators.
    lambda scene, share: (0.3 if scene.device == "cpu" else 0.6) * share,
    mechanism="native_norms",
)
