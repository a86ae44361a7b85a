"""Computes bf16 matrix products with the float32 kernels, on a CPU without bf16 instructions."""

from outpace.diagnose.profile import Scene
from outpace.patches.rewrites.rewrite import Edits, Rewrite, helper, in_the_script
from outpace.patches.source import Source

_HELPER = '''
def through_float32(product):
    """Multiply bf16 values, add them in float32 and round once, as bf16 instructions do."""

    def kernel(*tensors, **options):
        dtype = tensors[0].dtype
        tensors = [tensor.float() if dtype == {torch}.bfloat16 else tensor for tensor in tensors]
        return product(*tensors, **options, out=tensors[0].new_empty(0)).to(dtype)

    return kernel


# On a CPU without bf16 instructions, torch's own bf16 products are far slower.
# It warns once that they are replaced.
if not {torch}.ops.mkldnn._is_mkldnn_bf16_supported():
    product_kernels = {torch}.library.Library("aten", "IMPL")
    for product_name in ("mm", "addmm", "bmm", "baddbmm"):
        product_kernels.impl(
            product_name, through_float32(getattr({torch}.ops.aten, product_name).out), "CPU"
        )
'''
_NAMES = ("through_float32", "product_kernels", "product_name")


def _replace_kernels(source: Source, scene: Scene) -> Edits:
    if not scene.emulated_product_share:
        return
    user = in_the_script(source, scene)  # an operator can be replaced only once
    if user and all(map(source.is_free, _NAMES)):
        torch, imports = source.spell("torch")
        yield from imports
        yield helper(source, user, _HELPER.format(torch=torch))


BF16_PRODUCTS = Rewrite(
    "bf16_products",
    "Compute bf16 matrix products with the float32 kernels",
    _replace_kernels,
    lambda scene, share: 0.7 * scene.emulated_product_share,
)
