"""The names of what the sandbox provisions."""

ACCOUNT_ID = "123456789012"
REGION = "us-east-1"
BUCKET = "metaflow-sandbox"
TABLE = "metaflow-sandbox"
IMAGE = "metaflow-sandbox:latest"
LOG_GROUP = "/aws/batch/job"
CPU_QUEUE = "sandbox-cpu"
GPU_QUEUES = {"p4d.24xlarge": "sandbox-p4d", "p3dn.24xlarge": "sandbox-p3dn"}
JOB_ROLE = f"arn:aws:iam::{ACCOUNT_ID}:role/sandbox-job"
STEP_FUNCTIONS_ROLE = f"arn:aws:iam::{ACCOUNT_ID}:role/sandbox-step-functions"
EVENTS_ROLE = f"arn:aws:iam::{ACCOUNT_ID}:role/sandbox-events"
