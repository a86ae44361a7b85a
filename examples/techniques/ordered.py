"""python ordered.py --data-order stair"""

import common
import torch
from torch.utils.data import DataLoader

from outpace.techniques import ordering

parser = common.parser(steps=400)
parser.add_argument("--data-order", choices=["random", "stair", "saw"], default="random")
args = parser.parse_args()
torch.manual_seed(args.seed)
model, data = (
    common.language_model(),
    common.TRAINING[torch.randperm(len(common.TRAINING))[: args.steps * common.BATCH]],
)
# A window's difficulty is its surprise under a model of byte pairs.
pairs = torch.ones(256, 256).index_put(
    (data[:, :-1], data[:, 1:]), torch.tensor(1.0), accumulate=True
)
scores = -(pairs / pairs.sum(1, keepdim=True)).log()[data[:, :-1], data[:, 1:]].mean(1)
order = (
    range(len(data)) if args.data_order == "random" else getattr(ordering, args.data_order)(scores)
)
common.train(
    model, DataLoader(data, common.BATCH, sampler=ordering.OrderedSampler(order)), args.steps
)
print("score:", common.held_out_loss(model))
