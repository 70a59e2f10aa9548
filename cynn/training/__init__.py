"""Losses, optimizers and the Trainer."""
