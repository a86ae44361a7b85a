"""Folds batch norms into convolutions."""

import collections
import functools
from typing import Any

import torch


@functools.cache
def fold_batch_norms(model: Any) -> None:
    """Before the first call, fold each batch norm into the convolution whose output it gets."""
    nn = torch.nn
    convolutions = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
    norms = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    run = model.forward
    calls: list[tuple[Any, Any, Any]] = []
    pairs: list[tuple[Any, Any]] = []

    def note_call(layer: Any, args: Any, output: Any) -> None:
        calls.append((layer, args[0] if args else None, output))

    def find_pairs() -> None:
        uses = collections.Counter(layer for layer, _, _ in calls)
        makers = {id(made): layer for layer, _, made in calls if type(layer) in convolutions}
        for norm, given, _ in calls:
            before = makers.get(id(given))
            is_fixed = type(norm) in norms and not norm.training and norm.running_mean is not None
            if is_fixed and before is not None and uses[norm] == uses[before] == 1:
                pairs.append((before, norm))
        calls.clear()

    def fold(*_: Any) -> None:
        for before, norm in pairs:
            statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
            with torch.inference_mode(False), torch.no_grad():
                weight, bias = nn.utils.fuse_conv_bn_weights(
                    before.weight, before.bias, *statistics
                )
            before.forward = functools.partial(before._conv_forward, weight=weight, bias=bias)
            norm.forward = lambda values: values

    pending = [each for each in model.modules() if type(each) in convolutions + norms]

    @functools.wraps(run)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if pending:
            hooks = [layer.register_forward_hook(note_call) for layer in pending]
            pending.clear()
            one_row = torch.utils._pytree.tree_map_only(
                torch.Tensor, lambda tensor: tensor[:1].clone(), (args, kwargs)
            )
            with torch.no_grad():
                run(*one_row[0], **one_row[1])
            for hook in hooks:
                hook.remove()
            find_pairs()
            fold()
        return run(*args, **kwargs)

    model.forward = forward
    model.register_load_state_dict_post_hook(fold)
