"""A stand-in for the Hugging Face hub on loopback, with as much of its API as `datasets` needs.

`python tests/hub.py FOLDER` serves each FOLDER/OWNER/NAME as a data set with one commit. It prints
its address, and ends when its standard input closes.
"""

import hashlib
import json
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "0123456789abcdef0123456789abcdef01234567"
_ROUTE = re.compile(r"(/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?")


@contextmanager
def serve_hub(folder, cache, launcher=()):
    """Yields the variables that lead a command to this hub alone, and to a cache of its own."""
    command = [*launcher, sys.executable, "-P", __file__, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as hub:
        address = hub.stdout.readline().strip()
        assert address, "The hub did not start."
        yield {
            "HF_ENDPOINT": address,
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_DATASETS_CACHE": str(cache / "datasets"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            # `datasets` counts downloads at an address of its own.
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            # It also asks datasets-server.HOST about each data set. The hub gets that, and refuses.
            "http_proxy": address,
            "https_proxy": address,
            "no_proxy": "127.0.0.1",
        }


def save_data_set(folder, configs):
    """As openai/gsm8k is laid out. `configs` has the rows of each split of each config."""
    card = []
    for config, splits in configs.items():
        for split, rows in splits.items():
            save_parquet(folder / config / f"{split}-00000-of-00001.parquet", rows)
        files = [{"split": split, "path": f"{config}/{split}-*"} for split in splits]
        card.append({"config_name": config, "data_files": files})
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(card)}\n---\n")


def save_parquet(file, rows):
    import pyarrow
    import pyarrow.parquet

    file.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        address = urlsplit(self.path)
        route = _ROUTE.fullmatch(unquote(address.path))
        if not route or not (repository := self.server.folder / route[2]).is_dir():
            return self._refuse("RepoNotFound")
        is_api, name, verb, inside = route.groups(default="")
        paths = sorted(repository.rglob("*"))
        entries = {str(path.relative_to(repository)): path for path in paths}
        if not is_api and inside in entries and entries[inside].is_file():
            return self._send_file(entries[inside].read_bytes())
        if is_api and verb in ("", "revision"):
            files = [{"rfilename": key} for key, path in entries.items() if path.is_file()]
            return self._send_json({"id": name, "sha": COMMIT, "siblings": files})
        if verb == "paths-info":
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            chosen = [key for key in form["paths"] if key in entries]
        elif verb == "tree" and (repository / inside).is_dir():
            is_recursive = "recursive=true" in address.query.lower()
            below = (repository / inside).glob("**/*" if is_recursive else "*")
            chosen = sorted(str(path.relative_to(repository)) for path in below)
        else:
            return self._refuse("EntryNotFound")
        return self._send_json([_described(key, entries[key]) for key in chosen])

    do_HEAD = do_POST = do_GET

    def _send_file(self, data):
        self._send(200, data, {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'})

    def _send_json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _refuse(self, code):
        self._send(404, b"", {"X-Error-Code": code})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": COMMIT}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _described(name, path):
    data = path.read_bytes() if path.is_file() else b""
    kind = "file" if path.is_file() else "directory"
    return {"type": kind, "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.folder = Path(sys.argv[1])
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    sys.stdin.read()
