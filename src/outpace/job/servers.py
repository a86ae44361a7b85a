"""What a server's command says of its model and its number formats."""

import itertools
import re
from pathlib import Path

from outpace.job import flags, layout, shell
from outpace.job.command import Command
from outpace.job.variant import Variant

_FORMAT_FLAG = re.compile(r"--(.*dtype|quantization|cache-type-.|precision)|-ct[kv]|-q")
_MODEL_FLAG = re.compile(r"--(model(-path)?|served-model-name|force-model)|serve")
_LONG_FLAGS = {"-ctk": "--cache-type-k", "-ctv": "--cache-type-v", "-q": "--quantization"}
_FORMAT_VARIABLES = {
    "LLAMA_ARG_CACHE_TYPE_K": "--cache-type-k",
    "LLAMA_ARG_CACHE_TYPE_V": "--cache-type-v",
}
_DEFAULT_FORMAT = re.compile(r".* auto|--cache-type-. f16")
_FEWEST_FLOAT_BITS = 15
_GGUF_FLAGS = ("-m", "--model", "-hf", "-hfr", "--hf-repo", "-hff", "--hf-file")
_GGUF_TYPE = re.compile(
    r"[-_.:/]((?:[it]?q\d(?:_[a-z\d]{1,3})*|b?f16|f32|mxfp4))(?=\.gguf|-\d+-of-|$)"
)


def model_names(command: Command) -> list[str]:
    """Return the words of the command that name a model."""
    words = [
        part
        for word in command.words
        for part in (word.split("=", 1) if word[:2] == "--" else [word])
    ]
    return [
        name
        for flag, name in itertools.pairwise(words)
        if _MODEL_FLAG.fullmatch(flag) and name[:1] != "-"
    ]


def may_be_a_model(name: str) -> bool:
    """Return whether transformers might load `name`: a model folder, or a name on the Hub."""
    return Path(name, "config.json").is_file() or bool(
        re.fullmatch(r"\w[\w.-]*/[\w.-]+|(distil)?gpt2[\w-]*", name)
    )


def _words(project: Path, variant: Variant) -> list[str]:
    """Return the words of the command, after those of any script that it runs."""
    script = layout.wrapped_script(project, variant.command)
    changed = variant.files.get(script or "")
    text = (
        changed.decode(errors="replace")
        if changed
        else layout.script_text(project, variant.command)
    )
    return [*shell.loose_words(text), *variant.command.words]


def formats(project: Path, variant: Variant) -> list[str]:
    """Return each flag that sets a number format, with its value, unless that is the default."""
    words = _words(project, variant)
    variables = variant.command.environment
    given: dict[str, str | None] = {
        flag: variables[name] for name, flag in _FORMAT_VARIABLES.items() if name in variables
    }
    for word in words:
        flag = word.partition("=")[0].replace("_", "-")
        if _FORMAT_FLAG.fullmatch(flag):
            given[_LONG_FLAGS.get(flag, flag)] = flags.value_of(words, flag)
    found = [f"{flag} {value}" for flag, value in sorted(given.items())]
    return [entry for entry in found if not _DEFAULT_FORMAT.fullmatch(entry)]


def _gguf_type(project: Path, variant: Variant) -> str | None:
    """Return the quantisation in the name of the command's GGUF model, as `Q4_K_M`."""
    pairs = itertools.pairwise(_words(project, variant))
    names = [name.lower() for flag, name in pairs if flag in _GGUF_FLAGS]
    return next((found[1].upper() for name in names if (found := _GGUF_TYPE.search(name))), None)


def formats_by_batch(weight_bits: float | None) -> list[str]:
    """Return the format that a change of settings may alter although no flag names it.

    With quantised weights, llama.cpp rounds the activations to 8 bits for some sizes of batch, and
    converts the weights to floats for others.
    """
    return ["activations in 8 bits or floats, by the batch"] if is_quantised(weight_bits) else []


def is_quantised(weight_bits: float | None) -> bool:
    return bool(weight_bits and weight_bits < _FEWEST_FLOAT_BITS)


def formats_of_both(
    project: Path, sides: tuple[Variant, Variant], weight_bits: list[float | None]
) -> tuple[list[str], list[str]]:
    """Return each side's formats, with those of its weights where the sides' differ.

    `weight_bits` is the mean size of a weight on each side, as its server gave it, which no file's
    name can hide. The names tell formats of equal size apart.
    """
    ours, theirs = (formats(project, side) for side in sides)
    types = [_gguf_type(project, side) for side in sides]
    for values, unit in ((types, "weights"), (weight_bits, "bits a weight")):
        if all(values) and values[0] != values[1]:
            return [*ours, f"{values[0]} {unit}"], [*theirs, f"{values[1]} {unit}"]
    return ours, theirs
