"""Molecular dynamics on a learnt force field (`python -m particles`), and a compiled layer."""

from particles.dynamics import simulate
from particles.mix import Mix

__all__ = ["Mix", "simulate"]
