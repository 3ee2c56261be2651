"""Which storage errors are transient, and what to say about the others."""

import errno
import logging
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_delay, wait_exponential, wait_random

from mccr_dist.errors import InputError, StorageError

T = TypeVar("T")
log = logging.getLogger(__name__)

# Matched by name, so that a job on local files never imports the AWS client.
_TRANSIENT_TYPES = {
    *("ConnectionError", "HTTPClientError", "TimeoutError"),
    *("ClientPayloadError", "IncompleteReadError", "ResponseParserError", "FlexibleChecksumError"),
    "CredentialRetrievalError",
}
# Most come with status 400. STS answers too, where a role is assumed.
_TRANSIENT_CODES = {
    *("SlowDown", "Throttling", "ThrottlingException", "ThrottledException", "KMS.ThrottlingException"),
    *("RequestThrottled", "RequestThrottledException", "RequestLimitExceeded", "BandwidthLimitExceeded"),
    *("TooManyRequestsException", "RequestTimeout", "RequestTimeoutException", "IDPCommunicationError"),
    *("ConditionalRequestConflict", "OperationAborted", "PriorRequestNotComplete"),
    # A repeated write is sent whole, which fixes a body that was cut off or damaged and an upload that was lost.
    *("IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch", "NoSuchUpload"),
}
# MinIO answers 499, "client disconnected", to the requests that it is serving when it shuts down.
_TRANSIENT_STATUSES = {408, 429, 499, *range(500, 600)} - {501}
_NO_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _type_names(error: BaseException) -> set[str]:
    return {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}


def _is_news(record: logging.LogRecord) -> bool:
    """aiohttp has asyncio log a traceback for every upload that is cut off, which the retry reports in one line."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ClientConnectionResetError")


logging.getLogger("asyncio").addFilter(_is_news)


def s3_answer(error: BaseException) -> tuple[str, int]:
    """The S3 error code and HTTP status behind an exception, or ("", 0)."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return response.get("Error", {}).get("Code", ""), status
    return "", 0


def _is_full(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or s3_answer(error)[1] == 507


def _is_transient(error: BaseException) -> bool:
    code, status = s3_answer(error)
    known = status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES or bool(_type_names(error) & _TRANSIENT_TYPES)
    return known and not _is_full(error)


def _explain(error: Exception, uri: str, seconds: float) -> Exception | None:
    code, status = s3_answer(error)
    said = re.sub(r"://\S*@", "://", str(error))  # AWS_ENDPOINT_URL may hold a password
    if _is_full(error):
        return StorageError(f"No space is left for {uri}. Free some, then run the same command with the same --run-id.")
    if "CredentialRetrievalError" in _type_names(error):
        # Its text may hold whatever a credential process printed.
        provider = getattr(error, "kwargs", {}).get("provider", "its provider")
        return StorageError(
            f"The AWS credentials for {uri} could not be fetched from {provider} for {seconds:g} s. "
            "Check the role or the profile, then run the same command with the same --run-id."
        )
    if _is_transient(error):
        return StorageError(
            f"{uri} stayed unreachable for {seconds:g} s ({said}). Check the endpoint, or raise storage.retry_seconds."
        )
    if _type_names(error) & _NO_CREDENTIALS:
        return InputError(f"No AWS credentials were found for {uri}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    if code in ("NoSuchBucket", "InvalidBucketName") or "ParamValidationError" in _type_names(error):
        return InputError(f"The bucket of {uri} does not exist. Create it, or correct the name or the endpoint.")
    if isinstance(error, PermissionError) or getattr(error, "errno", None) == errno.EROFS:
        reason = code or getattr(error, "strerror", "")
        return InputError(f"Access to {uri} was refused ({reason}). Check the credentials and their rights.")
    if isinstance(error, NotADirectoryError):
        return InputError(f"A part of the path {uri} is a file, not a folder. Give another path.")
    if isinstance(error, IsADirectoryError):
        return InputError(f"{uri} is a folder, where a file belongs. Move it away.")
    if isinstance(error, ValueError) and said.startswith("Invalid endpoint"):
        return InputError(f"The S3 endpoint for {uri} is not a URL. Set one such as http://minio:9000.")
    if status == 501:
        return InputError(f"The server of {uri} lacks a part of S3 ({said}). It must support conditional writes.")
    if status in (301, 400):
        return InputError(f"S3 refused the request for {uri} ({said}). Check the region, endpoint and credentials.")
    if "BotoCoreError" in _type_names(error):
        return InputError(f"The AWS client cannot be used for {uri} ({said}). Check its profile and variables.")
    if status not in (0, 404) or getattr(error, "errno", None) in (errno.EIO, errno.ESTALE):
        return StorageError(f"Storage failed for {uri} ({said}). Run the same command with the same --run-id.")
    return None


def with_retries(action: Callable[[], T], uri: str, seconds: float) -> T:
    """Run a storage action, retrying transient errors for `seconds` and explaining the well-known lasting ones."""

    def warn(state: RetryCallState) -> None:
        log.warning("storage did not answer for %s; trying again (attempt %d)", uri, state.attempt_number)

    retrying = Retrying(
        retry=retry_if_exception(_is_transient),
        wait=wait_exponential(multiplier=0.5, max=10) + wait_random(0, 0.5),
        stop=stop_after_delay(seconds),
        before_sleep=warn,
        reraise=True,
    )
    try:
        return retrying(action)
    except Exception as error:
        if explained := _explain(error, uri, seconds):
            raise explained from error
        raise
