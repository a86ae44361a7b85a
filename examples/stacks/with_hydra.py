"""python with_hydra.py trainer.lr=0.002"""

import hydra
import torch
import toy


@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(config):
    model = toy.Model(**config.model)
    optimizer = torch.optim.AdamW(model.parameters(), config.trainer.lr)
    batches = iter(torch.utils.data.DataLoader(toy.dataset(), config.data.batch_size))
    for _ in range(config.trainer.max_steps):
        for _ in range(config.trainer.grad_accum):
            (model(*next(batches)) / config.trainer.grad_accum).backward()
        optimizer.step()
        optimizer.zero_grad()


main()
