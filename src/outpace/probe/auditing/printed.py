"""Finds the results of an evaluation in the text that a job prints after it."""

from __future__ import annotations

import re

_METRICS = (
    "loss|acc|accuracy|score|metric|error|err|ppl|perplexity|bpc|bpb|nll|mse|rmse|mae|f1|auc|"
    "precision|recall|bleu|wer|iou|miou|psnr|ndcg|hr|top"
)
_SPLITS = re.compile(r"(?<![a-z])(train|val|test|eval|dev|held)")
_NUMBER = r"-?\d+(?:\.\d+)?(?:e[+-]?\d+)?|nan|inf"
_RESULT = re.compile(
    rf"(?<![a-z])(?P<name>(?:{_METRICS})(?:@?\d+)?)(?![a-z0-9])['\"]?\s*[:=]?\s*['\"]?"
    rf"(?:tensor\()?(?P<value>{_NUMBER})(?![a-z\d])"
    # A running average often follows the latest batch's value.
    rf"(?:\s*\(\s*(?P<average>{_NUMBER})\))?"
)


def results(text: str) -> dict[str, str]:
    """Return the last number that is printed for each name, such as `val loss` or `acc@1`.

    Numbers that the text attributes to training are left out.
    """
    found = {}
    for line in text.lower().splitlines():
        for match in _RESULT.finditer(line):
            split = ["", *_SPLITS.findall(line, 0, match.start())][-1]
            if split != "train":
                found[f"{split} {match['name']}".strip()] = match["average"] or match["value"]
    return found
