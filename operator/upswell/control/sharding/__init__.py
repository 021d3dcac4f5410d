"""Dividing the work among the operator's replicas, through Leases."""
