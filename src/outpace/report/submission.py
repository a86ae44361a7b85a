"""What became of a submitted patch or setting."""

from typing import Any

from outpace.journal.records import Offer, Trial

_RESULTS = {"kept": "same", "no_gain": "same", "void": "different"}


def summary(offer: Offer | None, trial: Trial | None, best: Trial | None) -> dict[str, Any]:
    result = _RESULTS.get(trial.status, trial.status) if trial else "failed"
    detail = (offer.detail if offer else "") or (trial.detail if trial else "")
    if trial is None:
        verdict = f"Refused before any run: {detail}."
    elif result == "same":
        standing = "the best so far" if best is trial else f"behind {best.label}" if best else "no gain"
        verdict = f"The same result, at about {trial.speedup:.2f}x the baseline's speed with {trial.label}: {standing}."
    else:
        verdict = f"{trial.status.capitalize()}: {detail.rstrip('.')}."
    shown = {"number", "settings", "status", "peak_bytes", *["speedup"] * (result == "same")}  # a wrong result has none
    return {
        "result": result,
        "verdict": verdict,
        "output": trial.output if trial else "",
        "next_step": "That is one short trial. Submit more, or search on to confirm the best."
        if result == "same"
        else "Correct it and submit again.",
        "patch": offer and offer.as_json(),
        "trial": trial and trial.model_dump(mode="json", include=shown),
        "best": best and best.model_dump(mode="json", include={"number", "settings", "speedup"}),
    }
