"""This module has only a compiled interface: see team.pxd."""
