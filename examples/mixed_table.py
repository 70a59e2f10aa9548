"""Classify a table with categories and missing values, in a scikit-learn Pipeline."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import cynn
from cynn.sklearn import NetworkClassifier


def generate_shipments(row_count, rng):
    """Return shipments, and whether each is late. That depends on distance times transport mode."""
    table = pd.DataFrame(
        {
            "distance_km": rng.uniform(50, 2000, row_count),
            "mass_kg": rng.lognormal(3, 0.7, row_count),
            "mode": rng.choice(["road", "rail", "air"], row_count),
            "customs": rng.choice(["none", "standard", "inspection"], row_count),
        }
    )
    hours = (
        table["distance_km"] / table["mode"].map({"road": 45, "rail": 70, "air": 500})
        + table["customs"].map({"none": 0, "standard": 6, "inspection": 18})
        + table["mass_kg"] / 10
        + rng.normal(0, 1, row_count)
    )
    for column in "mass_kg", "customs":
        table.loc[rng.random(row_count) < 0.1, column] = None
    return table, np.where(hours > 24, "late", "on time")


def build_network(feature_count, output_count):
    block = cynn.Sequential(cynn.LayerNorm(32), cynn.Linear(32, 32), cynn.GELU(), cynn.Dropout(0.1))
    return cynn.Sequential(
        cynn.Linear(feature_count, 32), cynn.Residual(block), cynn.Linear(32, output_count)
    )


table, labels = generate_shipments(4000, np.random.default_rng(0))
x_train, x_test, y_train, y_test = train_test_split(table, labels, random_state=0)

# A missing number gets the median and an indicator column. A missing category gets its own column.
numeric_encoder = make_pipeline(
    SimpleImputer(strategy="median", add_indicator=True), StandardScaler()
)
encoder = make_column_transformer(
    (numeric_encoder, make_column_selector(dtype_include="number")),
    (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
)
classifier = NetworkClassifier(
    build_network, learning_rate_init=0.01, early_stopping=True, random_state=0
)
model = make_pipeline(encoder, classifier).fit(x_train, y_train)

baseline = pd.Series(y_test).value_counts(normalize=True).max()
print(f"test accuracy {model.score(x_test, y_test):.1%}; majority class {baseline:.1%}")
