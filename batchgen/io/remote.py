"""Reaching S3-compatible storage."""

import os
from typing import TYPE_CHECKING

from batchgen.errors import BatchgenError, JobError
from batchgen.io.specs import InputSpec, OutputSpec

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

SCHEME = "s3://"
REPLACING = "_REPLACING"  # lies in a folder while it may hold parts of two outputs

_REFUSALS = ("ACCESS_DENIED", "INVALID_ACCESS_KEY_ID", "SIGNATURE_DOES_NOT_MATCH", "NO_SUCH_BUCKET")


def is_remote(path: str) -> bool:
    scheme, marker, _ = path.partition("://")
    if marker and not path.startswith(SCHEME):
        raise JobError(f"{scheme}:// is not supported. Use a local or mounted path, or s3://BUCKET/KEY.")
    return bool(marker)


def s3(spec: InputSpec | OutputSpec) -> "FileSystem":
    """Credentials come from the usual AWS places, and never from the job file."""
    from pyarrow import fs

    endpoint, region = endpoint_and_region(spec)
    return fs.S3FileSystem(endpoint_override=endpoint, region=region, connect_timeout=2, request_timeout=60)


def endpoint_and_region(spec: InputSpec | OutputSpec) -> tuple[str | None, str]:
    from pyarrow import fs

    endpoint = spec.endpoint or _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
    region = spec.region or _variable("AWS_REGION", "AWS_DEFAULT_REGION")
    bucket = (spec.path or "").removeprefix(SCHEME).partition("/")[0]
    try:
        return endpoint, region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket))
    except (OSError, ValueError) as error:
        raise remote_error("find", SCHEME + bucket, error) from error


def remote_error(action: str, name: str, error: Exception) -> BatchgenError:
    kind = JobError if any(refusal in str(error) for refusal in _REFUSALS) else BatchgenError
    return kind(
        f"Cannot {action} {name}: {error}\n"
        "Check the bucket's name, `endpoint` (or AWS_ENDPOINT_URL),"
        " the region, and the AWS credentials and their rights."
    )


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
