"""Kafka clients, topics, offsets, reading and writing. Imports no other folder of the processor."""
