"""Placement against a real API server."""
