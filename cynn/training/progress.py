"""The progress of `fit` on standard error: a bar in a terminal or notebook, otherwise lines."""

import sys
from collections.abc import Mapping
from typing import Any, override


def _format_results(results: Mapping[str, float]) -> str:
    return ", ".join(f"{name}={value:.4g}" for name, value in results.items())


class ProgressReporter:
    """Reports nothing."""

    def report_steps(self, epoch: int, fraction: float, loss: float) -> None:
        """`fraction` of the 1-based `epoch` is done, with the mean loss `loss`."""

    def report_epoch(self, epoch: int, results: Mapping[str, float]) -> None:
        pass

    def close(self, message: str | None) -> None:
        """`message` says why training stopped early, if it did."""


class LineReporter(ProgressReporter):
    def __init__(self, last_epoch: int) -> None:
        self.last_epoch = last_epoch

    @override
    def report_epoch(self, epoch: int, results: Mapping[str, float]) -> None:
        line = f"epoch {epoch}/{self.last_epoch}: {_format_results(results)}"
        print(line, file=sys.stderr, flush=True)

    @override
    def close(self, message: str | None) -> None:
        if message is not None:
            print(message, file=sys.stderr, flush=True)


class BarReporter(LineReporter):
    def __init__(self, first_epoch: int, last_epoch: int) -> None:
        from tqdm.auto import tqdm  # slow to import

        super().__init__(last_epoch)
        self.first_epoch = first_epoch
        self.results: dict[str, float] = {}
        self.bar: Any = tqdm(
            total=last_epoch - first_epoch,
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
            dynamic_ncols=True,
            miniters=0,
        )

    @override
    def report_steps(self, epoch: int, fraction: float, loss: float) -> None:
        self._update_bar(epoch, fraction, {"loss": loss})

    @override
    def report_epoch(self, epoch: int, results: Mapping[str, float]) -> None:
        self._update_bar(epoch, 1, results)

    def _update_bar(self, epoch: int, fraction: float, results: Mapping[str, float]) -> None:
        self.results |= results
        self.bar.set_description(f"epoch {epoch}/{self.last_epoch}", refresh=False)
        self.bar.set_postfix_str(_format_results(self.results), refresh=False)
        self.bar.n = epoch - 1 - self.first_epoch + fraction  # increments would round past total
        self.bar.update(0)

    @override
    def close(self, message: str | None) -> None:
        self.bar.close()
        super().close(message)


def create_reporter(first_epoch: int, last_epoch: int, verbose: bool) -> ProgressReporter:
    if not verbose or sys.stderr is None:
        return ProgressReporter()
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        return BarReporter(first_epoch, last_epoch)
    return LineReporter(last_epoch)
