"""Watches the cluster, reports the worker's status and trims the journal."""
