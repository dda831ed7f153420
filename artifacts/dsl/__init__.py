"""What people write: sources, windows, expressions, features and models. Imports `catalogue` and `graph`."""
