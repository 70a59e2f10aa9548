"""What `fit` returns."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from cynn.extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class History(dict[str, list[float]]):
    """A list with a value per epoch for "loss", "lr", each metric, and their ``val_`` forms.

    Attributes
    ----------
    epochs : list of int
        Their numbers, counted from the Trainer's first.
    best_epoch : int or None
        With `patience`, the epoch whose state was restored.
    """

    def __init__(self) -> None:
        super().__init__()
        self.epochs: list[int] = []
        self.best_epoch: int | None = None

    def _append_epoch(self, epoch: int, results: dict[str, float]) -> None:
        self.epochs.append(epoch)
        for name, value in results.items():
            self.setdefault(name, []).append(value)

    def plot(self, axes: Axes | Iterable[Axes] | None = None) -> Figure:
        """Draw the loss and each metric against the epoch. It needs the extra ``plot``.

        Parameters
        ----------
        axes : matplotlib.axes.Axes or a sequence of them, optional
            The first gets the loss, and each further one the next metric. By default, a new
            figure shows them all.

        Returns
        -------
        matplotlib.figure.Figure
        """
        names = [*dict.fromkeys(["loss", *(k.removeprefix("val_") for k in self if k != "lr")])]
        if axes is None:
            pyplot = require("matplotlib.pyplot", "plot")
            size = 4.5 * len(names), 3.4
            _, axes = pyplot.subplots(1, len(names), figsize=size, layout="constrained")
        panels = np.ravel(np.array([*axes] if isinstance(axes, Iterable) else axes, object))
        if not len(panels):
            raise ValueError("axes must hold at least one matplotlib Axes")
        for name, panel in zip(names, panels, strict=False):
            self._plot_entry(name, panel)
        figure: Figure = panels[0].get_figure(root=True)
        return figure

    def _plot_entry(self, name: str, panel: Axes) -> None:
        for key, label, color in (name, "training", "C0"), (f"val_{name}", "validation", "C1"):
            if key in self:
                marker = "." if len(self.epochs) < 50 else ""
                panel.plot(self.epochs, self[key], color=color, marker=marker, label=label)
        values = self.get(name, []) + self.get(f"val_{name}", [])
        if values and max(values) > 50 * min(values) > 0:
            panel.set_yscale("log")
        if self.best_epoch is not None:
            panel.axvline(self.best_epoch, color="gray", linestyle=":", label="best epoch")
        panel.set_xlabel("epoch")
        panel.set_ylabel(name, parse_math=False)
        panel.locator_params(axis="x", integer=True)
        panel.grid(alpha=0.3)
        if values:
            panel.legend()
