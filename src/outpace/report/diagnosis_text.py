"""The baseline's figures as rows, for the doctor, the reports and a model's prompt."""

from outpace.diagnose.diagnosis import Diagnosis
from outpace.report import profile_text
from outpace.units import duration, size

Rows = list[tuple[str, str]]


def diagnosis_rows(found: Diagnosis) -> Rows:
    hardware = [("Hardware", found.machine.hardware)] if found.machine.hardware else []
    if found.facts or not found.phase_shares:
        return [*found.facts, *hardware]
    speed = f"{found.samples_per_second:,.1f} samples a second"
    # Count tokens only if a sample has more than one. Then prefer them to samples, since the
    # first dimension of a batch of sequences may be time.
    if found.tokens_per_second and found.tokens_per_second > found.samples_per_second:
        speed = f"{found.tokens_per_second:,.0f} tokens a second"
    startup = duration(found.startup_seconds)
    rows = [
        ("Update", f"{duration(found.update_seconds)}, after {startup} of start-up"),
        ("Time in", profile_text.phases(found.phase_shares)),
        ("Peak memory", size(found.peak_bytes) + (" a rank" if found.machine.ranks > 1 else "")),
        ("Throughput", speed),
        ("Model", f"{found.parameters:,} parameters, computing in {found.dtype}"),
        *hardware,
    ]
    if found.mfu and found.peak_flops:
        peak = f"{found.peak_flops / 1e12:.3g} TFLOP/s"
        source = (
            "the datasheet's peak" if found.peak_source == "datasheet" else "a measured matmul peak"
        )
        rows.append(("MFU", f"{found.mfu:.1%} of {source} of {peak}"))
    noise = (
        f"about {found.noise:.1%} between identical runs; "
        f"a gain of {found.detectable_gain:.0%} can be shown"
    )
    agreement = "bit for bit" if found.repeats == "bitwise" else "up to rounding"
    return [*rows, ("Noise", noise), ("Repeats", f"yes, {agreement}, as Outpace seeds and runs it")]
