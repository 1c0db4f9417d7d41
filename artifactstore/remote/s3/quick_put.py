"""Writing small files at half the cost in processor time, which is what limits a push of thousands.

For each request boto3 works out the server's address, the region and the headers anew. Here they are taken from one
write that it made, and only the key, the checksum and the signature change. The connections are boto3's own, so its
proxy, certificates and time limits hold. It only ever reports success: whatever else happens is boto3's to try again.
"""

import hashlib
import hmac
import os
import re
import time
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, quote, urlsplit

from botocore.awsrequest import AWSPreparedRequest
from botocore.exceptions import BotoCoreError

ALGORITHM = "AWS4-HMAC-SHA256"
UNSIGNED = "UNSIGNED-PAYLOAD"  # the checksum is signed, and the server holds the body to it
_SCOPE = re.compile(rf"{ALGORITHM} Credential=.*/\d+/([\w-]+)/s3/aws4_request,")


class QuickPut:
    """Like `put_object` with a SHA-256 and `IfNoneMatch="*"`."""

    def __init__(self, s3: Any, credentials: Any, key: str, request: Any) -> None:
        """`request` is boto3's own for `key`. Unless that was signed in the usual way, this writes nothing."""
        self._connections, self._credentials = s3._endpoint.http_session, credentials
        self._bucket = urlsplit(request.url.removesuffix(quote(key)))
        signed = _SCOPE.match(os.fsdecode(request.headers.get("Authorization", "")))
        self._region = signed[1] if signed and request.url.endswith(quote(key)) else None

    def put(self, key: str, data: bytes, checksum: str) -> str | None:
        """The new file's ETag."""
        if (region := self._region) is None:
            return None
        url = self._bucket._replace(path=self._bucket.path + quote(key))
        with suppress(BotoCoreError):
            headers = self._signed(url, region, {"if-none-match": "*", "x-amz-checksum-sha256": checksum})
            answer = self._connections.send(AWSPreparedRequest("PUT", url.geturl(), headers, data, False))
            if answer.status_code == 200:
                return str(answer.headers.get("ETag", "")).strip('"')
            if answer.status_code < 409:  # it objects to the request itself, and would to the next
                self._region = None
        return None

    def _signed(self, url: SplitResult, region: str, headers: dict[str, str]) -> dict[str, str]:
        """Signature Version 4."""
        keys, now = self._credentials.get_frozen_credentials(), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        headers |= {"host": url.netloc, "x-amz-content-sha256": UNSIGNED, "x-amz-date": now}
        if keys.token:
            headers["x-amz-security-token"] = keys.token
        names, scope = sorted(headers), (now[:8], region, "s3", "aws4_request")
        canonical = ["PUT", url.path, "", *(f"{name}:{headers[name]}" for name in names), "", ";".join(names), UNSIGNED]
        hashed = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
        signature = f"AWS4{keys.secret_key}".encode()
        for text in (*scope, "\n".join([ALGORITHM, now, "/".join(scope), hashed])):
            signature = hmac.digest(signature, text.encode(), "sha256")
        credential = "/".join([keys.access_key, *scope])
        fields = f"Credential={credential}, SignedHeaders={';'.join(names)}, Signature={signature.hex()}"
        return headers | {"authorization": f"{ALGORITHM} {fields}"}
