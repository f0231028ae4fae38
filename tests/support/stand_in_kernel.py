"""The stand-in's one kernel repository, for the real `kernels` client. Its builds are a line of Python each."""

import hashlib
import json

from aiohttp import web

BRANCHES = {
    "v1": "flash_attn_varlen_func = print",
    "v2": "raise ImportError('libcuda.so.1: cannot open shared object file: No such file or directory')",
    "v3": "raise ImportError('libcudart.so.12: cannot open shared object file: No such file or directory')",
}
COMMITS = {branch: branch[1] * 40 for branch in BRANCHES}
BUILD = "build/torch-cpu"


def files_of(request):
    revision = request.match_info["revision"]
    branch = next((branch for branch, commit in COMMITS.items() if revision in (branch, commit)), None)
    if not branch:
        raise web.HTTPNotFound(headers={"X-Error-Code": "RevisionNotFound"})
    about = {"name": "flash-attn3", "id": f"_attention_{branch}", "version": int(branch[1]), "license": "MIT"}
    about |= {"python-depends": [], "backend": {"type": "cpu"}}
    return COMMITS[branch], {f"{BUILD}/__init__.py": BRANCHES[branch], f"{BUILD}/metadata.json": json.dumps(about)}


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


async def publisher(request):
    return web.json_response({"name": request.match_info["name"], "trustedKernelPublisher": True})


async def refs(_):
    branches = [{"name": name, "ref": f"refs/heads/{name}", "targetCommit": sha} for name, sha in COMMITS.items()]
    return web.json_response({"branches": branches, "tags": [], "converts": []})


async def info(request):
    commit, files = files_of(request)
    siblings = [{"rfilename": name} for name in files]
    return web.json_response({"id": request.match_info["repo"], "sha": commit, "siblings": siblings})


async def tree(request):
    _, files = files_of(request)
    entries = [{"type": "file", "path": name, "size": len(text), "oid": digest(text)} for name, text in files.items()]
    return web.json_response([{"type": "directory", "path": BUILD, "oid": digest(BUILD)}, *entries])


async def download(request):
    commit, files = files_of(request)
    text = files[request.match_info["file"]]
    return web.Response(text=text, headers={"X-Repo-Commit": commit, "ETag": digest(text)})


def kernel_routes():
    repo = "/kernels/{repo:[^/]+/[^/]+}"
    return [
        web.get("/api/organizations/{name}/overview", publisher),
        web.get("/api" + repo + "/refs", refs),
        web.get("/api" + repo + "/revision/{revision}", info),
        web.get("/api" + repo + "/tree/{revision}{folder:(/.*)?}", tree),
        web.get(repo + "/resolve/{revision}/{file:.*}", download),
    ]
