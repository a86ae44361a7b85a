"""Asks the frameworks that a job has imported for their options, as dotted keys and values."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .. import imports, patching
from ..models import engines
from .scalars import scalar

_OPTIONAL_PACKAGES = ("liger_kernel", "flash_attn", "transformer_engine")
_caught: dict[str, Any] = {}


def install() -> None:
    imports.after("hydra.core.utils", _watch_hydra)
    imports.after("tyro", _watch_tyro)


def describe(but: str = "") -> dict[str, dict[str, Any]]:
    """Return the options of each imported framework, except the one named by `but`.

    A framework is left out if its version does not answer as expected.
    """
    found = {}
    for name, (module, ask) in _FRAMEWORKS.items():
        with contextlib.suppress(Exception):
            if (
                name != but
                and module in sys.modules
                and (answer := ask(sys.modules[module])) is not None
            ):
                found[name] = dict(_leaves(answer))
    return found


def composed() -> dict[str, Any]:
    """Return the config that Hydra or tyro gave the job."""
    return {key: value for config in _caught.values() for key, value in _leaves(config)}


def packages() -> list[str]:
    """Return which of the optional kernel packages the job can import."""
    return [
        name for name in _OPTIONAL_PACKAGES if name in sys.modules or importlib.util.find_spec(name)
    ]


def instances(module: str, name: str) -> list[Any]:
    """Return the live instances of a class, or none if its module is not imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kind)] if kind else []


def _leaves(thing: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        yield f"{prefix}<class>", type(thing).__qualname__
        thing = {
            field.name: getattr(thing, field.name, None) for field in dataclasses.fields(thing)
        }
    for key, value in thing.items() if isinstance(thing, Mapping) and depth < 6 else ():
        if value is None or scalar(value) is not None:
            yield f"{prefix}{key}", scalar(value)
        else:
            yield from _leaves(value, f"{prefix}{key}.", depth + 1)


def _watch_hydra(module: Any) -> None:

    @patching.wrap(module, "run_job")
    def running(run: patching.Original, /, *args: Any, **kwargs: Any) -> Any:
        from omegaconf import OmegaConf

        config = OmegaConf.to_container(kwargs.get("config") or args[1], resolve=False)
        _caught["hydra"] = {key: value for key, value in config.items() if key != "hydra"}
        return run(*args, **kwargs)


def _watch_tyro(module: Any) -> None:

    @patching.wrap(module, "cli")
    def parsing(parse: patching.Original, /, *args: Any, **kwargs: Any) -> Any:
        _caught["tyro"] = parse(*args, **kwargs)
        return _caught["tyro"]


def _lightning(module: Any) -> Any:
    (cli,) = instances(module.__name__, "LightningCLI")
    actions = cli._parser(cli.subcommand)._actions
    linked = {action.dest for action in actions if type(action).__name__.endswith("ActionLink")}
    return {
        key: value
        for key, value in cli.config.get(cli.subcommand or "", cli.config).items()
        if key not in linked
    }


def _deepspeed(module: Any) -> Any:
    zero_config = engines.running[-1].engine._config.zero_config
    return {"zero_optimization": zero_config.model_dump(by_alias=True)}


def _accelerate(module: Any) -> Any:
    """Return the launcher's flags, whose values it hands to the job as environment variables."""
    from accelerate.commands.launch import launch_command_parser

    names = [action.dest for action in launch_command_parser()._actions]
    return {
        name: os.environ.get(f"ACCELERATE_{name}".upper(), os.environ.get(name.upper()))
        for name in names
    }


def _llamafactory(module: Any) -> Any:
    return instances(module.__name__, "ModelArguments")[0]


def _axolotl(module: Any) -> Any:
    return {name: field.default for name, field in module.AxolotlInputConfig.model_fields.items()}


_FRAMEWORKS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "hydra": ("hydra", lambda module: _caught.get("hydra")),
    "tyro": ("tyro", lambda module: _caught.get("tyro")),
    "lightning": ("lightning.pytorch.cli", _lightning),
    "pytorch_lightning": ("pytorch_lightning.cli", _lightning),
    "deepspeed": ("deepspeed", _deepspeed),
    "accelerate": ("accelerate", _accelerate),
    "llamafactory": ("llamafactory.hparams.model_args", _llamafactory),
    "axolotl": ("axolotl.utils.schemas.config", _axolotl),
    "megatron": ("megatron.training.arguments", lambda module: {}),
}
