"""An S3 and a GCS server on the loopback interface, each behind a relay that counts bytes and drops connections.

Run as a program with `s3` or `gs`, it prints its port and serves until its input is closed.
"""

import contextlib
import logging
import os
import random
import socket
import socketserver
import subprocess
import sys
import threading

import fsspec

BUCKET = "bucket"
_SETTINGS = {"s3": ("AWS_", "TENSORSTORE_S3"), "gs": ("GOOGLE_", "GCE_", "TENSORSTORE_GCS")}


def environment(scheme, address):
    """Made-up credentials and one endpoint, so that no client looks for either anywhere else."""
    url = f"http://{address}"
    if scheme == "s3":
        return {
            **dict.fromkeys(
                ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_EC2_METADATA_SERVICE_ENDPOINT"), url
            ),
            **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"), "testing"),
            **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
            **dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), "us-east-1"),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
    return {
        **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), url),
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address),
        **dict.fromkeys(("NO_GCE_CHECK", "GCSFS_NO_TELEMETRY"), "true"),
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "testing",
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        # Otherwise it asks Google's control plane what kind of bucket this is.
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }


class Relay(socketserver.ThreadingTCPServer):
    """With a `drop_rate`, each packet in either direction may be the one at which its connection breaks."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.drop_rate, self.dropped, self.downloaded = port, 0.0, 0, 0
        # Without TLS, curl takes half a header for an empty answer, so TensorStore fails where it would retry.
        self.cuts_headers = False
        self._random = random.Random(0)

    def finish_request(self, client, _):
        with socket.create_connection(("127.0.0.1", self.port)) as server:
            upload = threading.Thread(target=self._pump, args=(client, server, False), daemon=True)
            upload.start()
            self._pump(server, client, True)
            upload.join()

    def _pump(self, source, target, is_download):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**18):
                if self._random.random() < self.drop_rate:
                    self.dropped += 1
                    if self.cuts_headers or not data.startswith(b"HTTP/"):
                        target.sendall(data[: len(data) // 2])
                    break
                self.downloaded += is_download * len(data)
                target.sendall(data)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def running(scheme, *, relayed=True):
    """Starts a server, and gives its relay.

    The environment is not put back: the clients read it once, and must never be left to their defaults.
    """
    with contextlib.ExitStack() as stack:
        command, pipe = [sys.executable, "-P", __file__, scheme], subprocess.PIPE
        server = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe))
        stack.callback(server.kill)
        port, relay = int(server.stdout.readline()), None
        if relayed:
            port = (relay := stack.enter_context(Relay(port))).server_address[1]
            threading.Thread(target=relay.serve_forever, daemon=True).start()
            stack.callback(relay.shutdown)
        for name in [name for name in os.environ if name.startswith(_SETTINGS[scheme])]:
            del os.environ[name]
        os.environ.update(environment(scheme, f"127.0.0.1:{port}"))
        for name in ("no_proxy", "NO_PROXY"):
            os.environ[name] = f"127.0.0.1,{os.environ.get(name, '')}"
        fsspec.config.conf.update(s3={}, s3a={}, gs={"token": "anon"}, gcs={"token": "anon"})
        yield relay


def _serve_s3():
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.moto_server.threaded_moto_server import ThreadedMotoServer
    from moto.s3.models import s3_backends

    s3_backends[DEFAULT_ACCOUNT_ID]["aws"].create_bucket(BUCKET, "us-east-1")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    return server.get_host_and_port()[1]


def _serve_gs():
    from gcp_storage_emulator.handlers import objects
    from gcp_storage_emulator.server import create_server

    download = objects.download

    def with_generation(request, response, storage):
        """GCS sends this header, which TensorStore needs and the emulator leaves out."""
        download(request, response, storage)
        if response.status < 300:
            found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
            response["x-goog-generation"] = found["generation"]

    objects.download = with_generation
    server = create_server("127.0.0.1", 0, in_memory=True, default_bucket=BUCKET)
    server.start()
    return server._api._httpd.server_address[1]


if __name__ == "__main__":
    logging.disable()
    print({"s3": _serve_s3, "gs": _serve_gs}[sys.argv[1]](), flush=True)
    sys.stdin.read()
    os._exit(0)
