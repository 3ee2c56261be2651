"""s3fs, for an instance role that is slow and a policy that grants little."""

import asyncio
import logging
import os
import time
from typing import Any

import s3fs
from aiobotocore.session import AioSession
from botocore.exceptions import NoCredentialsError
from fsspec.asyn import sync

from mccr_dist.errors import StorageError

ROLE_SECONDS = 5
ROLE_PAUSES = (0, 1, 2)
log = logging.getLogger(__name__)


class _PatientSession(AioSession):
    """The AWS client gives an instance role one try of one second, and then goes without credentials for good."""

    async def get_credentials(self) -> Any:
        if "AWS_METADATA_SERVICE_TIMEOUT" not in os.environ:
            self.set_config_variable("metadata_service_timeout", ROLE_SECONDS)
        may_have_role = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true"
        for pause in ROLE_PAUSES if may_have_role else ROLE_PAUSES[:1]:
            await asyncio.sleep(pause)
            asked = time.monotonic()
            if (credentials := await super().get_credentials()) is not None:
                return credentials
        if may_have_role and time.monotonic() - asked >= self.get_config_variable("metadata_service_timeout"):
            raise StorageError(
                "No AWS credentials were found, and the instance role did not answer in time. Run the same command "
                "again. On a machine with no role, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        raise NoCredentialsError


class S3(s3fs.S3FileSystem):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.session: Any = self.session or _PatientSession(**self.kwargs)

    def variables(self) -> dict[str, str]:
        """What this client has found in the environment, a profile or a role, for a library that has its own."""
        return sync(self.loop, self._variables)

    async def _variables(self) -> dict[str, str]:
        about = (await self.set_session()).meta
        keys = await (await self.session.get_credentials()).get_frozen_credentials()
        found = {"ACCESS_KEY_ID": keys.access_key, "SECRET_ACCESS_KEY": keys.secret_key, "SESSION_TOKEN": keys.token}
        found["REGION"] = "us-east-1" if about.region_name == "aws-global" else about.region_name
        found["ENDPOINT_URL"] = about.endpoint_url
        return {f"AWS_{name}": value for name, value in found.items() if value}

    async def _info(self, path: str, *arguments: Any, **options: Any) -> dict[str, Any]:
        """A policy for `prefix/*` refuses the HEAD of `prefix` itself, and may refuse that of a missing key below."""
        try:
            return await super()._info(path, *arguments, **options)
        except PermissionError:
            bucket, key, _ = self.split_path(path)
            if await self._first_key(bucket, f"{key}/" if key else ""):
                return {"name": self._strip_protocol(path), "type": "directory", "size": 0}
            try:
                exists = await self._first_key(bucket, key) == key
            except PermissionError:
                exists = False  # the prefix itself, with nothing below it
            if exists:
                raise
            raise FileNotFoundError(path) from None

    async def _first_key(self, bucket: str, prefix: str) -> str | None:
        listing = await self._call_s3("list_objects_v2", self.kwargs, Bucket=bucket, Prefix=prefix, MaxKeys=1)
        return next((entry["Key"] for entry in listing.get("Contents", [])), None)

    async def _abort_mpu(self, bucket: str, key: str, mpu: str) -> None:
        """A failure here would hide the one that ended the upload, which decides whether it is tried again."""
        try:
            await super()._abort_mpu(bucket, key, mpu)
        except Exception as error:
            log.warning(
                "the parts of a failed upload to s3://%s/%s remain (%s); allow s3:AbortMultipartUpload, "
                "and let a lifecycle rule remove them",
                *(bucket, key, type(error).__name__),
            )


# So that `s3fs.S3FileSystem.clear_instance_cache()` makes these clients read new credentials too.
S3._cache = s3fs.S3FileSystem._cache
