"""The Hub client moves a bucket's bytes through Xet, which a stand-in cannot serve. Here two calls use HTTP."""

import os
import urllib.parse
import urllib.request
from pathlib import Path

from huggingface_hub import HfApi


def _send(api, method, bucket, path, data=None):
    url = f"{os.environ['HF_ENDPOINT']}/bytes/{bucket}/{urllib.parse.quote(path)}"
    request = urllib.request.Request(url, data, {"Authorization": f"Bearer {api.token}"}, method=method)
    return urllib.request.urlopen(request).read()


def batch_bucket_files(self, bucket_id, *, add=None, delete=None):
    for content, path in add or []:
        _send(self, "PUT", bucket_id, path, content if isinstance(content, bytes) else Path(content).read_bytes())
    for path in delete or []:
        _send(self, "DELETE", bucket_id, path)


def download_bucket_files(self, bucket_id, files, *, raise_on_missing_files=False):
    for path, target in files:
        Path(target).write_bytes(_send(self, "GET", bucket_id, path))


HfApi.batch_bucket_files, HfApi.download_bucket_files = batch_bucket_files, download_bucket_files
