"""How fast a config trains and decodes here. With `vocab_size` it reads random tokens, and needs no tokenizer."""

from pathlib import Path
from typing import Any

from ablate.api.configuration import Configuration
from ablate.bench import operators, throughput
from ablate.store.plots import check_named_plot, free_plot_name, save_named_plot, save_plot


def time_training(
    configuration: Configuration, vocab_size: int | None, seconds: float | None, *, peers: bool, every_option: bool
) -> dict[str, Any]:
    planner, overrides = configuration.planner()
    with throughput.setting(planner, overrides, vocab_size) as setting:
        return throughput.measure(setting, seconds or 5.0, peers=peers, every_option=every_option)


def time_decoding(
    configuration: Configuration, vocab_size: int | None, batches: list[int] | None, contexts: list[int] | None
) -> dict[str, Any]:
    planner, overrides = configuration.planner()
    return throughput.measure_decoding(planner, overrides, vocab_size, batches or [1, 16], contexts)


def time_operators(configuration: Configuration, vocab_size: int | None, plot: Path | None) -> dict[str, Any]:
    if plot:
        check_named_plot(plot)
    planner, overrides = configuration.planner()
    with throughput.setting(planner, overrides, vocab_size) as setting:
        result = operators.profile_operators(setting)
    png = operators.plot(result)
    usual = planner.spec(overrides).root / "profile.png"
    plot = save_named_plot(plot, png) if plot else save_plot(free_plot_name(usual), png)
    return result | {"plot": str(plot)}
