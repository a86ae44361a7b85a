"""Peak FLOP/s of devices from their makers' datasheets, for dense matrices."""

import re

# TFLOP/s as (16-bit, TF32, FP32). The first pattern that matches a device's name wins.
_TERAFLOPS: dict[str, tuple[float, float | None, float]] = {
    r"H[12]00 NVL": (835, 417, 60),
    r"H100 PCIe": (756, 378, 51),
    r"\bG?H[12]00\b": (989, 494, 67),
    r"\bA[18]00\b": (312, 156, 19.5),
    r"\bL40S\b": (362, 183, 91.6),
    r"\bL4\b": (121, 60, 30.3),
    r"\bA10\b": (125, 62.5, 31.2),
    r"V100-SXM": (125, None, 15.7),
    r"\bT4\b": (65, None, 8.1),
    r"MI3(00|25)X": (1307, 653, 163),
}


def datasheet_flops(device_name: str, dtype: str) -> float | None:
    column = {"bfloat16": 0, "float16": 0, "tf32": 1}.get(dtype, 2)
    row = next(
        (row for pattern, row in _TERAFLOPS.items() if re.search(pattern, device_name)), None
    )
    peak = row[column] if row and "MIG" not in device_name else None
    return peak * 1e12 if peak else None
