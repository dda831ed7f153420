"""A web handler that scores each payment before it is accepted, with features from its own process."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from detect import fit, simulate
from features import features, fraud

import f3

NAMES = [feature.name for feature in features]
REVIEW_FROM = 0.3
MAX_BODY_BYTES = 10_000


class Checkout(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            size = min(max(int(self.headers.get("Content-Length", 0)), 0), MAX_BODY_BYTES)
            # The payment counts in its own windows, as it did in training, and only once if it is retried.
            [values] = online.features(json.loads(self.rfile.read(size))).select(NAMES).values
        except (ValueError, f3.F3Error) as error:
            return self.reply(400, {"error": str(error)})
        score = float(np.append(values, 1) @ weights)
        # A null feature makes the score NaN, and such a payment goes to review.
        self.reply(200, {"decision": "accept" if score < REVIEW_FROM else "review"})

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


if __name__ == "__main__":
    weights = fit(f3.compute(fraud, simulate()))
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 8000
    with f3.Online("fraud") as online, ThreadingHTTPServer(("127.0.0.1", port), Checkout) as server:
        print(f"Scoring payments at http://127.0.0.1:{port}", flush=True)
        server.serve_forever()
