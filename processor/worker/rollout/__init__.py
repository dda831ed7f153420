"""Follows the catalogue, builds and warms the next plan, and proposes its activation."""
