"""A complete Butler with only the two required webhooks. It starts one local worker per queued task, up to four.

    python examples/minimal_butler.py tcp://127.0.0.1:2345 2346
    scaler scheduler tcp://127.0.0.1:2345 --butler http://127.0.0.1:2346

It does not authenticate requests, so it listens on loopback only.
"""

import json
import subprocess
import sys
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer

if len(sys.argv) != 3 or not sys.argv[2].isdecimal():
    sys.exit(__doc__)
SCHEDULER_ADDRESS, PORT = sys.argv[1], int(sys.argv[2])
TAGS, MAX_GROUPS = {"example"}, 4
processes = {}  # by group ID


def handle_request(body):
    """Start one group per queued task in `body` that `TAGS` satisfies, up to `MAX_GROUPS` in total."""
    queued_task_count = sum(entry["count"] for entry in body["tasks"] if TAGS.issuperset(entry["tags"]))
    free_capacity = MAX_GROUPS - sum(process.poll() is None for process in processes.values())
    started_groups = []
    for _ in range(min(queued_task_count, free_capacity)):
        group_id, worker_id = str(uuid.uuid4()), str(uuid.uuid4())
        options = ["--workers=1", f"--tags={','.join(TAGS)}", f"--group-id={group_id}", f"--worker-ids={worker_id}"]
        processes[group_id] = subprocess.Popen([sys.executable, "-m", "scaler", "worker", SCHEDULER_ADDRESS, *options])
        started_groups.append({"worker_group_id": group_id, "worker_ids": [worker_id]})
    return {"worker_groups": started_groups}


def handle_release(body):
    """Terminate the groups that `body` lists."""
    for group_id in body["worker_group_ids"]:
        if process := processes.pop(group_id, None):  # an unknown ID is ignored
            process.terminate()
            process.wait()
    return {}


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        handle_webhook = {"/request": handle_request, "/release": handle_release}[self.path]
        response = handle_webhook(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())


HTTPServer(("127.0.0.1", PORT), WebhookHandler).serve_forever()
