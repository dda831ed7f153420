"""Avro messages: a general reader and a compiled fast path. Imports `codecs.events`."""

# fastavro's own readers raise, and so lose the whole message. A logical type of ours takes the place of each.
LENIENT = "f3-lenient"
MEANING, UNIT = "f3-meaning", "f3-unit-ns"  # Where a schema then keeps its logical type, and the unit of a time.
