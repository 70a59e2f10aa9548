"""Train on Fashion-MNIST, from a directory of IDX files (Debian: dataset-fashion-mnist)."""

import argparse

import numpy as np

import cynn
from cynn import BatchNorm, Conv2d, Dropout, Flatten, Linear, MaxPool2d, ReLU


def build_conv_block(in_channels, out_channels):
    return [
        Conv2d(in_channels, out_channels, 3, padding=1),
        BatchNorm(out_channels),
        ReLU(),
        MaxPool2d(2),
    ]


def build_mlp():
    return [Flatten(), Linear(784, 256), ReLU(), Linear(256, 128), ReLU(), Linear(128, 10)]


def build_convbn():
    return [
        *build_conv_block(1, 32),
        *build_conv_block(32, 64),
        Flatten(),
        Linear(3136, 128),
        ReLU(),
        Linear(128, 10),
    ]


def build_best():
    hidden = [Dropout(0.3), Linear(6272, 256), BatchNorm(256), ReLU(), Dropout(0.4)]
    return [
        *build_conv_block(1, 64),
        *build_conv_block(64, 128),
        Flatten(),
        *hidden,
        Linear(256, 10),
    ]


def flip_randomly(x, y, rng):
    mask = rng.random(len(x)) < 0.5
    x[mask] = x[mask, :, ::-1]
    return x, y


CONFIGURATIONS = {
    "mlp": (build_mlp, cynn.Adam(1e-3), {"epochs": 10, "batch_size": 128}),
    "convbn": (build_convbn, cynn.Adam(1e-3), {"epochs": 4, "batch_size": 64}),
    "best": (
        build_best,
        cynn.AdamW(3e-3, weight_decay=0.05),
        {
            "epochs": 10,
            "batch_size": 128,
            "schedule": cynn.schedules.cosine(10, warmup=1),
            "transform": flip_randomly,
        },
    ),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", nargs="?", default="/usr/share/datasets/fashion-mnist")
parser.add_argument("--network", choices=CONFIGURATIONS, default="convbn")
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()

cynn.manual_seed(arguments.seed)
(images, labels), (test_images, test_labels) = cynn.datasets.load_idx_folder(arguments.directory)
build_layers, optimizer, options = CONFIGURATIONS[arguments.network]
# The images stay uint8: the first layer divides by 255.
net = cynn.Sequential(cynn.Standardize(0, 255), *build_layers())
print(net.summary(images.shape[1:]))
cynn.Trainer(net, cynn.CrossEntropy(), optimizer).fit(images, labels, **options)
print(f"test accuracy: {np.mean(net.predict(test_images).argmax(1) == test_labels):.2%}")
