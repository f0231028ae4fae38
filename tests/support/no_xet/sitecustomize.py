"""What a stand-in cannot serve: a bucket's bytes move through Xet, and a kernel needs a CUDA build of torch.

Here three calls use plain HTTP. Each is replaced when its package is imported, so other processes pay nothing.
"""

import importlib.machinery
import os
import sys
from pathlib import Path


def _send(token, method, path, data=None):
    import urllib.parse
    import urllib.request

    url = f"{os.environ['HF_ENDPOINT']}/{urllib.parse.quote(path)}"
    request = urllib.request.Request(url, data, {"Authorization": f"Bearer {token}"}, method=method)
    return urllib.request.urlopen(request).read()


def batch_bucket_files(self, bucket_id, *, add=None, delete=None):
    for content, path in add or []:
        data = content if isinstance(content, bytes) else Path(content).read_bytes()
        _send(self.token, "PUT", f"bytes/{bucket_id}/{path}", data)
    for path in delete or []:
        _send(self.token, "DELETE", f"bytes/{bucket_id}/{path}")


def download_bucket_files(self, bucket_id, files, *, raise_on_missing_files=False):
    for path, target in files:
        Path(target).write_bytes(_send(self.token, "GET", f"bytes/{bucket_id}/{path}"))


def install_kernel(repo_id, *, version):
    return Path(_send(os.environ["HF_TOKEN"], "GET", f"kernel/{repo_id}/{version}").decode())


def _patch_hub(module):
    module.HfApi.batch_bucket_files, module.HfApi.download_bucket_files = batch_bucket_files, download_bucket_files


def _patch_kernels(module):
    module.install_kernel = install_kernel


class PatchOnImport:
    @staticmethod
    def find_spec(name, path=None, target=None):
        patch = {"huggingface_hub.hf_api": _patch_hub, "kernels": _patch_kernels}.get(name)
        if patch and (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), patch(module))
            return spec
        return None


sys.meta_path.insert(0, PatchOnImport)
