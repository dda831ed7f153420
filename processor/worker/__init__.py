"""The process that turns source topics into vectors, through the journal. Imports `task` and all below it."""
