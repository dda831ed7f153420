"""The release queue, its checks and its verdicts. Imports `task` and all below it, but not `offline`."""
