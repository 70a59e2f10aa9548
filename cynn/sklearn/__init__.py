"""scikit-learn estimators on cynn networks. They need the extra ``sklearn``."""

from cynn.extras import require

require("sklearn", "sklearn")

from cynn.sklearn.estimators import (  # noqa: E402
    MLPClassifier,
    MLPRegressor,
    NetworkClassifier,
    NetworkRegressor,
)

__all__ = ["MLPClassifier", "MLPRegressor", "NetworkClassifier", "NetworkRegressor"]
