"""The manual's layer in Cython, built as a user would, with and without a fault."""

from pathlib import Path

import pytest
from parts import extract_snippets

PAGE = Path(__file__).parents[2] / "docs" / "compiled-layers.md"
CHECK = """
    import numpy as np
    from Cython.Build.Cythonize import main
    main(["-i", "gain.pyx"])
    import cynn
    from cynn.testing import check_gradients
    from gain import Gain

    x = np.random.default_rng(0).normal(size=(4, 3))
    try:
        check_gradients(Gain(3), x)
    except AssertionError as error:
        raise SystemExit(print(error))
    trainer = cynn.Trainer(Gain(3), cynn.MeanSquaredError(), cynn.Adam(0.05))
    trainer.fit(x, 2 * x, epochs=300, verbose=False)
    cynn.save(trainer.network, "gain.cynn")
    frozen = cynn.load("gain.cynn", classes=[Gain]).freeze(3)
    print(frozen.predict(np.ones(3)).round(2))
"""


@pytest.mark.parametrize(
    ("removed_condition", "expected"),
    [
        (None, "[2. 2. 2.]"),
        ("requires_input_grad", "when context.requires_input_grad is false"),
    ],
)
def test_layer_is_checked_trained_saved_and_frozen(removed_condition, expected, python, tmp_path):
    pytest.importorskip("Cython")
    source = extract_snippets(PAGE, "cython")
    if removed_condition:
        source = source.replace(f"if context.{removed_condition}:", "if True:")
    (tmp_path / "gain.pyx").write_text(source)
    assert expected in python(CHECK, CFLAGS="-O0").splitlines()[-1]
