"""Hand-written RMSNorm and LayerNorm become native ones."""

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
    for x, *affine in itertools.permutations([code for code in formula.leaves if code != epsilon] or [""]):
        for name in ["layer_norm", *["rms_norm"] * (has_rms and len(affine) < 2)] if len(affine) < 3 else []:
            if all(_is_a_weight(formula, code) for code in affine) and _is(formula, name, x, affine, epsilon, size):
                return name, [x, f"{x}.shape[-1:]", *affine, f"eps={epsilon}"]
    return None


def _is_a_weight(formula: Formula, code: str) -> bool:
    source = formula.flow.source
    given = [source.code(value) for value in source.attribute_values(formula.leaves[code])]
    return code.startswith("self.") and all("Parameter" in value or "torch." in value for value in given)


def _is(formula: Formula, name: str, x: str, affine: list[str], epsilon: str, size: float) -> bool:
    """Inputs as small as epsilon show where it is added, and two ranks show that the last dimension is meant."""
    weight, bias = _WEIGHT if affine else 1.0, _BIAS[::-1] if len(affine) > 1 else 0.0
    for inputs in (size**0.5 * _X.reshape(2, 3, _WIDTH), size**0.5 * _X.reshape(6, _WIDTH)):
        centred = inputs - inputs.mean(-1, keepdims=True) * (name == "layer_norm")
        expected = centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + size) * weight + bias
        if not formula.equals({x: inputs, epsilon: size, **dict(zip(affine, (weight, bias), strict=False))}, expected):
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
