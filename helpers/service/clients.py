"""The load generator's clients: a process of their own, which needs only the standard library and starts at once.

It reads the server's base URL and a list of request bodies, sends them all together, and prints what each got and when.
"""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit


def ask(url: str, body: dict[str, Any], start: threading.Barrier) -> dict[str, Any]:
    address, text, times = urlsplit(url), "", list[float]()
    body = body | {"stream": True, "stream_options": {"continuous_usage_stats": True}}
    with closing(HTTPConnection(address.netloc, timeout=600)) as connection:
        start.wait()
        asked = time.perf_counter()
        headers = {"Content-Type": "application/json"}
        connection.request("POST", f"{address.path}/chat/completions", json.dumps(body).encode(), headers)
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(f"status {response.status}, {response.read().decode()}")
        for line in response:
            if line.startswith(b"data: {"):
                now, chunk = time.perf_counter(), json.loads(line[6:])
                if "error" in chunk:
                    sys.exit(chunk["error"]["message"])
                text += chunk["choices"][0]["delta"]["content"]
                times += [now] * (chunk["usage"]["completion_tokens"] - len(times))
    return {"asked": asked, "times": times, "text": text}


if __name__ == "__main__":
    url, bodies = json.load(sys.stdin)
    start = threading.Barrier(len(bodies))
    with ThreadPoolExecutor(len(bodies)) as pool:
        json.dump(list(pool.map(lambda body: ask(url, body, start), bodies)), sys.stdout)
