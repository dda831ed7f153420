"""On PYTHONPATH, this moves a process's wall clock by CLOCK_ERROR_SECONDS, and leaves its monotonic clock alone.

libfaketime 0.9.10 will not do: under it time.sleep fails, and librdkafka's waits last as long as the error.
"""

import os
import time

import confluent_kafka

ERROR_NS = int(os.environ["CLOCK_ERROR_SECONDS"]) * 10**9
right_time_ns = time.time_ns


class Producer(confluent_kafka.Producer):
    """Stamps records by the wrong clock, as librdkafka would on such a machine."""

    def produce(self, *arguments, timestamp=0, **named):
        super().produce(*arguments, timestamp=timestamp or time.time_ns() // 10**6, **named)


time.time_ns = lambda: right_time_ns() + ERROR_NS
time.time = lambda: time.time_ns() / 1e9
confluent_kafka.Producer = Producer
