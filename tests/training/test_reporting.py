import sys

import numpy as np
import parts
import pytest
from parts import fit

import cynn

X, Y = parts.blobs()


def test_a_log_gets_one_line_per_epoch_and_the_stop_reason(capsys):
    parts.trainer().fit(X, Y, epochs=9, validation=(X, (Y + 1) % 3), patience=2)
    *lines, reason = capsys.readouterr().err.splitlines()
    assert [line.split(": loss=")[0] for line in lines] == ["epoch 1/9", "epoch 2/9", "epoch 3/9"]
    assert reason == (
        "stopped early after epoch 3: val_loss did not improve in 2 epochs; restored epoch 1"
    )
    parts.trainer().fit(X, Y, epochs=9, callbacks=lambda *_: True)
    assert capsys.readouterr().err.endswith("after epoch 1: a callback returned True\n")


@pytest.mark.parametrize("arguments", [(X, Y), (lambda: (batch for batch in [(X, Y)]),)])
def test_a_terminal_gets_a_bar(arguments, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    parts.trainer().fit(*arguments, epochs=3)
    output = capsys.readouterr().err
    assert "epoch 3/3: 100%" in output and output.count("\n") == 1


def test_repr():
    trainer = parts.trainer(parts.mlp())
    fit(trainer)
    assert repr(trainer) == (
        "<Trainer of Sequential (67 parameters), CrossEntropy, Adam(lr=0.01): epochs=1, steps=3>"
    )


def test_errors_do_not_print_networks_or_arrays():
    network, array = parts.mlp(*(cynn.Tanh() for _ in range(50))), np.ones(500)
    for call in [
        lambda: cynn.Trainer(cynn.Huber(), network, cynn.Adam()),
        lambda: cynn.Trainer(network, network, cynn.Adam()),
        lambda: fit(parts.trainer(), validation=array),
        lambda: fit(parts.trainer(), metrics=[array]),
        lambda: fit(parts.trainer(), batch_size=1, schedule=lambda epoch: -1),
    ]:
        with pytest.raises(ValueError) as error:
            call()
        assert len(str(error.value)) < 120


def test_plot_draws_on_the_given_axes():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    axes = figure.subplots(2, 2)
    history = fit(parts.trainer(), epochs=2, metrics="accuracy")
    assert history.plot(axes[0]) is history.plot(axes[1, 1]) is figure
    assert [panel.get_ylabel() for panel in axes.flat] == ["loss", "accuracy", "", "loss"]
