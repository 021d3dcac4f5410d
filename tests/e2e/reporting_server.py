"""Runs in a pod. It tells the test of every request that reaches it, since a pod's log goes with the pod.

Usage: reporting_server.py LEDGER_HOST LEDGER_PORT

It starts sixty times in one test, so it imports nothing large.
"""

import signal
import socket
import socketserver
import sys
import threading
import time

counts = {"requests_running": 0, "requests_total": 0}
changes = threading.Condition()
stopping = threading.Event()


class Connection(socketserver.StreamRequestHandler):
    def handle(self):
        while line := self.rfile.readline():
            while self.rfile.readline().strip():
                pass
            path = line.split()[1].decode()
            if not path.startswith("/work/"):
                self.reply("".join(f"{name} {value}\n" for name, value in counts.items()))
            elif not self.work(path.removeprefix("/work/")):
                return

    def work(self, ticket):
        with changes:
            if stopping.is_set():
                return False
            ledger.sendall(f"{ticket}\n".encode())
            counts["requests_total"] += 1
            counts["requests_running"] += 1
        try:
            time.sleep(0.3)
            self.reply(socket.gethostname())
        finally:
            with changes:
                counts["requests_running"] -= 1
                changes.notify()
        return True

    def reply(self, text):
        self.wfile.write(
            f"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
        )


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


if __name__ == "__main__":
    ledger = socket.create_connection((sys.argv[1], int(sys.argv[2])))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=Server(("", 8000), Connection).serve_forever, daemon=True).start()
    signal.sigwait([signal.SIGTERM])
    with changes:
        stopping.set()
        changes.wait_for(lambda: not counts["requests_running"])
