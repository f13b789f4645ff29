"""An order is what a container needs to know. It travels through the datastore, and the job has its URL."""

import json
import os
from typing import Any

from ... import internals
from .request import INSTRUCTIONS_VARIABLE


def store_instructions(flow_datastore: Any, order: dict[str, Any]) -> str:
    url: str = flow_datastore.save_data([json.dumps(order).encode()], len_hint=1)[0][0]
    return url


def own_instructions() -> dict[str, Any]:
    bucket, key = split_s3_url(os.environ.pop(INSTRUCTIONS_VARIABLE))
    order: dict[str, Any] = json.load(internals.s3_client().get_object(Bucket=bucket, Key=key)["Body"])
    return order


def split_s3_url(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key
