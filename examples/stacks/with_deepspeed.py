"""torchrun --nproc-per-node 2 with_deepspeed.py --deepspeed_config zero.json"""

import argparse

import deepspeed
import torch
import toy

args = deepspeed.add_config_arguments(argparse.ArgumentParser()).parse_args()
torch.manual_seed(0)
model = toy.Model()
engine, *_ = deepspeed.initialize(args, model, torch.optim.AdamW(model.parameters()))
data = toy.dataset()
sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
for batch in torch.utils.data.DataLoader(
    data, engine.train_micro_batch_size_per_gpu(), sampler=sampler
):
    engine.backward(engine(*(part.to(engine.device) for part in batch)))
    engine.step()
