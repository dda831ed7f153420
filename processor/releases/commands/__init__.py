"""What `f3 publish`, `release`, `rollback`, `retire`, `status` and `history` do. Imports the rest of `releases`."""
