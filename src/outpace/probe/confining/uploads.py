"""Keeps a trial from changing anything remote.

Uploads to the Hugging Face Hub do nothing, and writes to object stores are refused.
"""

from __future__ import annotations

import functools
from typing import Any

from .. import imports, patching

_HUB_WRITES = (
    "create_",
    "delete_",
    "upload_",
    "update_",
    "preupload_",
    "move_",
    "super_squash",
    "sync_bucket",
)
_STORE_WRITES = ("Put", "Delete", "Create", "Upload", "Copy", "Complete")
_REMOTE_PROTOCOLS = {
    "s3",
    "s3a",
    "gs",
    "gcs",
    "az",
    "abfs",
    "adl",
    "hf",
    "hdfs",
    "oss",
    "sftp",
    "ftp",
}


def install() -> None:
    imports.after("huggingface_hub.hf_api", _silence_hub)
    imports.after("wandb", _disable_wandb)
    imports.after("mlflow", lambda module: setattr(module, "set_tracking_uri", lambda uri: None))
    imports.after("botocore.client", lambda module: _guard_client(module.BaseClient))
    imports.after("aiobotocore.client", lambda module: _guard_client(module.AioBaseClient))
    imports.after("fsspec.spec", lambda module: _guard_file_system(module.AbstractFileSystem))


def _refusal(what: str) -> PermissionError:
    return PermissionError(f"Outpace refused a remote write in a trial: {what}")


def _disable_wandb(module: Any) -> None:
    """Force `wandb.init` into disabled mode, since its argument would override WANDB_MODE.

    A folder of logs named `wandb` can be imported too, and has no `init`.
    """
    if init := getattr(module, "init", None):
        module.init = lambda *args, **kwargs: init(*args, **{**kwargs, "mode": "disabled"})


def _silence_hub(module: Any) -> None:
    from concurrent.futures import Future

    def skip(name: str, _api: Any, *args: Any, **kwargs: Any) -> Any:
        result = None
        if name == "create_repo":
            repo = kwargs.get("repo_id") or args[0]
            result = module.RepoUrl(
                "https://huggingface.co/" + (repo if "/" in repo else f"trial/{repo}")
            )
        if not kwargs.get("run_as_future"):
            return result
        future: Future[Any] = Future()
        future.set_result(result)
        return future

    for name in [name for name in vars(module.HfApi) if name.startswith(_HUB_WRITES)]:
        setattr(module.HfApi, name, functools.partialmethod(functools.partial(skip, name)))
        if hasattr(module, name):
            setattr(module, name, functools.partial(skip, name, None))


def _guard_client(client: Any) -> None:
    call = client._make_api_call

    def guarded(self: Any, operation_name: str, *args: Any, **kwargs: Any) -> Any:
        if (
            operation_name.startswith(_STORE_WRITES)
            and self.meta.service_model.service_name == "s3"
        ):
            raise _refusal(f"S3 {operation_name}")
        return call(self, operation_name, *args, **kwargs)

    client._make_api_call = guarded


def _guard_file_system(base: Any) -> None:

    @patching.wrap(base, "open")
    def guarded(
        open_file: patching.Original,
        /,
        self: Any,
        path: Any,
        mode: str = "rb",
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        protocols = {self.protocol} if isinstance(self.protocol, str) else set(self.protocol)
        if "r" not in mode and protocols & _REMOTE_PROTOCOLS:
            raise _refusal(str(path))
        return open_file(self, path, mode, *args, **kwargs)
