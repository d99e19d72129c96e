"""The process that talks to a bucket. It reads a request from each line of its input, and replies in JSON lines.

obstore's threads never end, and vLLM's core is forked after the download. In a process of its own, the download also
doesn't compete for the GIL with vLLM's import.
"""

import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from obstore.exceptions import GenericError

from ...request.bucket_url import Prefix
from ...request.types import Json
from ...runtime.processes import die_with_parent
from .failures import classify
from .stores import Stores
from .transfer import Transfer

_TEMPLATES = "additional_chat_templates"
_LISTING_SECONDS = 120
_printing = threading.Lock()


def main(job: Json) -> None:
    die_with_parent(job["parent"])
    prefix, stores = Prefix(*job["prefix"]), None
    try:
        stores = Stores(prefix)
        for request in map(json.loads, sys.stdin):
            if "files" in request:
                store = stores.open({"timeout": "1h", "read_timeout": "30s"}, _retries(10, 180, job["pause"]))
                Transfer(store, lambda size: _reply({"bytes": size})).run(request["files"])
                _reply({"result": None})
            else:
                listing = ThreadPoolExecutor(1).submit(_list_in_any_region, stores, prefix, job["pause"])
                _reply({"result": listing.result(_LISTING_SECONDS)})
    except BaseException as error:  # A panic in obstore is no `Exception`.
        _reply({"failure": classify(error, opened=bool(stores), anonymous=bool(stores and stores.anonymous))})
    os._exit(0)  # A normal exit would wait for the ranges that are under way.


def _list_in_any_region(stores: Stores, prefix: Prefix, pause: float) -> Json:
    try:
        return _list(stores, prefix, pause)
    except GenericError as error:
        if prefix.scheme == "s3" and classify(error)["kind"] == "region" and stores.follow_region():
            return _list(stores, prefix, pause)
        raise


def _list(stores: Stores, prefix: Prefix, pause: float) -> Json:
    """Only what lies directly under the prefix, since its folders can hold millions of objects."""
    store, start = stores.open({"timeout": "15s"}, _retries(3, 30, pause)), prefix.key("")
    top = store.list_with_delimiter(prefix.path or None)
    folders = [folder.removeprefix(start) for folder in top["common_prefixes"]]
    templates = store.list_with_delimiter(prefix.key(_TEMPLATES))["objects"] if _TEMPLATES in folders else []
    objects = {
        one["path"].removeprefix(start): (one["size"], one["e_tag"], one["last_modified"].isoformat())
        for one in [*top["objects"], *templates]
        if one["path"].startswith(start)  # The empty object that stands for the prefix itself loses its slash.
    }
    return {"objects": objects, "folders": folders}


def _retries(count: int, seconds: float, pause: float) -> Json:
    backoff = {"init_backoff": timedelta(seconds=pause), "max_backoff": timedelta(seconds=30 * pause), "base": 3}
    return {"max_retries": count, "retry_timeout": timedelta(seconds=seconds), "backoff": backoff}


def _reply(message: Json) -> None:
    with _printing:
        print(json.dumps(message), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
