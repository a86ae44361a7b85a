"""python diffusion.py --diffusion-loops 4

With more loops it makes fewer updates, so that as many layers are run in all.
"""

import common
import torch

from outpace.techniques.looped_diffusion import LoopedDenoiser, masked_loss

parser = common.parser(steps=500)
parser.add_argument("--diffusion-loops", type=int, default=1)
args = parser.parse_args()
torch.manual_seed(args.seed)
model = LoopedDenoiser(256, common.CONTEXT + 1, 48, most_loops=args.diffusion_loops, head_width=16)
steps = round(args.steps * 4 / (2 + 1 + args.diffusion_loops))
common.train(
    model,
    common.random_batches(steps),
    steps,
    lambda rows: masked_loss(model, rows, model.mask_token),
)
with torch.no_grad():
    print(
        "score:",
        masked_loss(
            model.eval(), common.HELD_OUT, model.mask_token, torch.Generator().manual_seed(0)
        ).item(),
    )
