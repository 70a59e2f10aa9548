"""Frozen networks, and the workspaces that embed them."""
