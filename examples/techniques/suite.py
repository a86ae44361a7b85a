"""python suite.py --nested-suite

Its score is the mean loss of three sizes. Trained apart, each is a plain transformer as deep and
wide as its exit.
"""

import common
import torch

from outpace.techniques.nested import NestedSuite

WIDTHS, DEPTHS = [32, 48, 64], [1, 1, 1]
parser = common.parser(steps=250)
parser.add_argument("--nested-suite", action="store_true")
args = parser.parse_args()
torch.manual_seed(args.seed)
if args.nested_suite:
    suite = NestedSuite(256, common.CONTEXT, WIDTHS, DEPTHS, head_width=16)
    common.train(suite, common.random_batches(args.steps), args.steps)
    models = [suite.extract(size) for size in range(len(WIDTHS))]
else:
    models = [
        common.language_model(width, sum(DEPTHS[: size + 1])) for size, width in enumerate(WIDTHS)
    ]
    for model in models:
        common.train(model, common.random_batches(args.steps), args.steps)
print("score:", sum(map(common.held_out_loss, models)) / len(models))
