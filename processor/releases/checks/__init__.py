"""The checks that run a release on real events: trials and shadow runs. Imports `queue` and `review`."""
