"""Fit a table whose columns and targets differ in scale by a million, and deploy it as one file."""

import sys

import numpy as np

import cynn

# A steel cantilever: its load in N, and its length and thickness in m.
rng = np.random.default_rng(0)
x = rng.uniform([1000, 0.2, 0.02], [5000, 0.5, 0.04], (6000, 3))
load, length, thickness = x.T
# Its peak stress in Pa, and its tip deflection in m.
y = np.stack([6 * load * length / thickness**3, 4 * load * length**3 / (2e11 * thickness**4)], 1)
train, test = slice(5000), slice(5000, None)

cynn.manual_seed(0)
network = cynn.Sequential(
    cynn.Standardize.from_data(x[train]),
    cynn.Linear(3, 64),
    cynn.Swish(),
    cynn.Linear(64, 64),
    cynn.Swish(),
    cynn.Linear(64, 2),
    cynn.Standardize.from_data(y[train]).inverse(),
)
trainer = cynn.Trainer(network, cynn.MeanSquaredError(), cynn.Adam(3e-3))
trainer.fit(x[train], y[train], epochs=100, validation=0.1, patience=30, schedule="cosine")

path = sys.argv[1] if len(sys.argv) > 1 else "cantilever.cynn"
cynn.save(network, path)

# The file holds the scaling too: it takes and returns physical units.
deployed = cynn.load(path).freeze((3,))
errors = (deployed.predict(x[test]) - y[test]).std(0) / y[test].std(0)
print(f"test error / standard deviation: stress {errors[0]:.2%}, deflection {errors[1]:.2%}")
