"""A run's metrics, reduced to the figures in its record. docs/measurements.md defines them."""

from collections.abc import Sequence

import numpy as np

from ablate.store.run import Row, finite

LAYER_SIGNALS = ("grad_norm", "residual_rms", "update_ratio", "max_logit", "attention_entropy")
SPIKE_SD = 7
_SPIKE_WINDOWS = (1000, 100)  # OLMo 2's, and one for runs too short for it


def spike_window(steps: int) -> int | None:
    return next((window for window in _SPIKE_WINDOWS if steps >= 2 * window), None)


def spike_score(values: np.ndarray, window: int) -> float:
    """The percentage of points at least 7 SD from the mean of the `window` before them. Team OLMo 2024."""
    before = np.lib.stride_tricks.sliding_window_view(values[:-1], window)
    spikes = 0
    for start in range(0, len(before), 4096):
        part = before[start : start + 4096]
        points = values[window + start : window + start + 4096]
        distance = abs(points - part.mean(1))
        spikes += int(((distance >= SPIKE_SD * part.std(1)) & (distance > 0)).sum())
    return 100 * spikes / len(before)


def by_layer(rows: Sequence[Row], signal: str) -> tuple[np.ndarray, list[int], np.ndarray]:
    """The probed steps, the layers that have this signal, and its values as (steps, layers)."""
    probed = [row for row in rows if "probe/log_z" in row]
    keys = [key for key in (probed[0] if probed else ()) if key.startswith(f"{signal}/layer_")]
    values = np.array([[row.get(key) for key in keys] for row in probed], dtype=float).reshape(len(probed), len(keys))
    return np.array([row["step"] for row in probed]), [int(key.rpartition("_")[2]) for key in keys], values


def part_metrics(rows: Sequence[Row]) -> dict[str, dict[int | None, np.ndarray]]:
    """What the model's parts report at each step, by name and layer. One from outside the layers has None."""
    keys = dict.fromkeys(key for row in rows for key in row if key.startswith(("part/", "plugin/")))
    found: dict[str, dict[int | None, np.ndarray]] = {}
    for key in sorted(keys, key=lambda key: key.startswith("plugin/")):
        section, _, name = key.partition("/")
        values = np.array([row.get(key) for row in rows], dtype=float)
        if section == "part":
            name, _, layer = name.rpartition("/layer_")
            found.setdefault(name, {})[int(layer)] = values
        else:
            found.setdefault(name, {None: values})
    return found


def without_skipped(rows: Sequence[Row]) -> list[Row]:
    """A step that fp16's loss scale skipped has no gradient and no update. The last row always stays."""
    return [*(row for row in rows[:-1] if not row.get("train/skipped")), *rows[-1:]]


def summarize(rows: Sequence[Row], clip: float | None) -> dict[str, float | None]:
    rows = without_skipped(rows)
    loss, norm = (np.array([row[key] for row in rows], dtype=float) for key in ("train/loss", "train/grad_norm"))
    good = np.isfinite(loss) & np.isfinite(norm)
    found: dict[str, float | None] = {"clip_rate": float((norm > clip).mean()) if clip else None}
    if window := spike_window(int(good.sum())):
        found["spike_window"] = window
        found["loss_spike_score"] = spike_score(loss[good], window)
        found["grad_spike_score"] = spike_score(norm[good], window)
    _, _, logits = by_layer(rows, "max_logit")
    if np.isfinite(logits).any():
        found["max_attention_logit"] = float(logits[np.isfinite(logits)].max())
    if last := next((row for row in reversed(rows) if "probe/log_z" in row), None):
        found |= {key: last.get(f"probe/{key}") for key in ("log_z", "attn_cap_active", "logit_cap_active")}
        for signal, worst in (("attention_entropy", np.min), ("residual_rms", np.max)):
            if (values := by_layer([last], signal)[2]).size:
                found[signal] = float(worst(values))
        for signal, name in (("update_ratio", "update_ratio"), ("grad_norm", "layer_grad_norm")):
            if (values := by_layer(rows, signal)[2]).size:
                found[name] = float(np.median(values, axis=0).max())
    found["accuracy"] = rows[-1].get("val/accuracy")
    return {key: value for key, value in found.items() if finite(value) is not None}
