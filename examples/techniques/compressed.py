"""torchrun --nproc-per-node 2 compressed.py --gradient-compression 8bit"""

import common
import torch
import torch.distributed as dist

from outpace.techniques import compression

parser = common.parser(steps=300)
parser.add_argument("--gradient-compression", choices=["none", "8bit", "1bit"], default="none")
args = parser.parse_args()
dist.init_process_group("gloo")
torch.manual_seed(args.seed + dist.get_rank())
model, optimizer = torch.nn.parallel.DistributedDataParallel(common.language_model()), None
if args.gradient_compression == "8bit":
    model.register_comm_hook(compression.EightBit(), compression.eight_bit_hook)
elif args.gradient_compression == "1bit":
    optimizer = compression.OneBitAdam(model.parameters(), 5e-3, warmup=max(2, args.steps // 5))
    model.register_comm_hook(optimizer, compression.one_bit_hook)
common.train(model, common.random_batches(args.steps), args.steps, optimizer=optimizer)
if dist.get_rank() == 0:
    print("score:", common.held_out_loss(model.module))
dist.barrier()
