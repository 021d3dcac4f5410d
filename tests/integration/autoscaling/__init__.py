"""The operator's process on a control plane with stand-in nodes."""
