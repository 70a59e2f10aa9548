"""Denoise Fashion-MNIST with a U-Net (IDX files from Debian's dataset-fashion-mnist)."""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import cynn

NOISE_STD = 0.25
TRAINING_IMAGE_COUNT = 30_000
FIGURE_COLUMNS = 10


def convolve(x, out_channels):
    return cynn.ReLU()(cynn.Conv2d(x.shape[-1], out_channels, 3, padding=1)(x))


def build_unet(image_shape, width=16):
    image = cynn.Input(image_shape)
    skip = convolve(convolve(image, width), width)
    x = convolve(convolve(cynn.MaxPool2d(2)(skip), 2 * width), 2 * width)
    x = cynn.ConvTranspose2d(2 * width, width, 2, stride=2)(x)
    x = convolve(cynn.concatenate([skip, x]), width)
    noise = cynn.Conv2d(width, 1, 1, init="zeros")(x)  # training starts from the identity
    return cynn.Model(image, image - noise)


def add_noise(images, rng):
    return images + NOISE_STD * rng.standard_normal(images.shape, np.float32)


def compute_psnr(images, clean_images):
    return -10 * np.log10(np.mean((images.clip(0, 1) - clean_images) ** 2))


def save_figure(images_by_title, path):
    figure, axes = plt.subplots(len(images_by_title), figsize=(9, 3.8), layout="constrained")
    for axis, (title, images) in zip(axes, images_by_title.items(), strict=True):
        axis.imshow(np.hstack(images[:FIGURE_COLUMNS, ..., 0]), cmap="gray", vmin=0, vmax=1)
        axis.set_title(title, loc="left")
        axis.set_axis_off()
    figure.savefig(path)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", nargs="?", default="/usr/share/datasets/fashion-mnist")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--figure", default="unet.png")
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()

cynn.manual_seed(arguments.seed)
(images, _), (test_images, _) = cynn.datasets.load_idx_folder(arguments.directory)
images, test_images = images[:TRAINING_IMAGE_COUNT] / np.float32(255), test_images / np.float32(255)
net = build_unet(images.shape[1:])
print(net.summary())
cynn.Trainer(net, cynn.MeanSquaredError(), cynn.Adam(3e-3)).fit(
    images,
    images,
    epochs=arguments.epochs,
    batch_size=16,
    schedule="cosine",
    transform=lambda x, y, rng: (add_noise(x, rng), y),  # new noise for every batch
)

noisy = add_noise(test_images, np.random.default_rng(arguments.seed))
denoised = net.predict(noisy)
before, after = compute_psnr(noisy, test_images), compute_psnr(denoised, test_images)
print(f"test PSNR: {before:.2f} dB before, {after:.2f} dB after")
titles = "Clean", f"Noisy, {before:.1f} dB", f"Denoised, {after:.1f} dB"
save_figure(dict(zip(titles, (test_images, noisy, denoised), strict=True)), arguments.figure)
