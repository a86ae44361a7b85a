"""torchrun --nproc-per-node 2 long_context.py --heads-at-once 2"""

import common
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from outpace.techniques.context_parallel import HeadwiseAttention

parser = common.parser(steps=100)
parser.add_argument("--heads-at-once", type=int, default=16, help="all 16 is Ulysses")
parser.add_argument("--length", type=int, default=1024)
args = parser.parse_args()
dist.init_process_group("gloo")
torch.manual_seed(args.seed)
attention = HeadwiseAttention(512, 16, kv_heads=4, heads_at_once=args.heads_at_once)
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Embedding(256, 512), attention, nn.Linear(512, 256))
)
text = common.TRAINING[:, 1:].flatten().unfold(0, args.length + 1, args.length)


def loss_of(rows):
    inputs, targets = (
        part.chunk(dist.get_world_size(), 1)[dist.get_rank()]
        for part in (rows[:, :-1], rows[:, 1:])
    )
    return F.cross_entropy(model(inputs).transpose(1, 2), targets)


common.train(
    model, (text[torch.randint(len(text), (2,))] for _ in range(args.steps)), args.steps, loss_of
)
