"""Time and score the estimators beside scikit-learn's, on its bundled data, at equal epochs."""

import warnings
from functools import partial
from statistics import geometric_mean

import numpy as np
from harness import Benchmark, Workload, create_parser, print_header, print_row
from sklearn import datasets, model_selection, neural_network, preprocessing

import cynn.sklearn


def create_task(name, dtype, use_cynn):
    warnings.simplefilter("ignore")
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    class_name = "MLPRegressor" if name == "diabetes" else "MLPClassifier"
    model = getattr(cynn.sklearn if use_cynn else neural_network, class_name)(
        random_state=0, n_iter_no_change=np.inf
    )
    return (
        model,
        preprocessing.scale(x).astype(dtype),
        preprocessing.scale(y) if name == "diabetes" else y,
    )


def prepare_fit(name, dtype, use_cynn):
    model, x, y = create_task(name, dtype, use_cynn)
    return Workload(partial(model.fit, x, y), model.fit(x, y).loss_curve_)


def main():
    benchmark, ratios = Benchmark(create_parser(__doc__).parse_args()), []
    backends = {
        "cynn": partial(prepare_fit, use_cynn=True),
        "scikit-learn": partial(prepare_fit, use_cynn=False),
    }
    print_header("Data set", "float64 ratio", "float32 ratio", "cynn's score", "scikit-learn's")
    for name in "iris", "wine", "breast_cancer", "diabetes", "digits":
        results = [benchmark.run(backends, name, dtype) for dtype in (np.float64, np.float32)]
        ratios.append([times["scikit-learn"] / times["cynn"] for times in results])
        scores = [
            model_selection.cross_val_score(*create_task(name, float, use_cynn)).mean()
            for use_cynn in (True, False)
        ]
        print_row(name, *ratios[-1], *scores)
    print_row("Geometric mean", *map(geometric_mean, zip(*ratios, strict=True)), "", "")


if __name__ == "__main__":
    main()
