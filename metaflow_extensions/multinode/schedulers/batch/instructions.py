"""What a container needs to know. It travels through the datastore, and the job has only its URL."""

import json
import os
from typing import Any

from ... import internals
from ...storage.s3 import split_s3_url
from .request import INSTRUCTIONS_VARIABLE


def store_instructions(flow_datastore: Any, instructions: dict[str, Any]) -> str:
    url: str = flow_datastore.save_data([json.dumps(instructions).encode()], len_hint=1)[0][0]
    return url


def own_instructions() -> dict[str, Any]:
    bucket, key = split_s3_url(os.environ.pop(INSTRUCTIONS_VARIABLE))
    instructions: dict[str, Any] = json.load(internals.s3_client().get_object(Bucket=bucket, Key=key)["Body"])
    return instructions
