"""A script. It reads rows of a store's address, a run's id, a status, and whether to replace another."""

import json
import sys

if __name__ == "__main__":
    from mlflow import MlflowClient

    for address, run_id, status, insists in json.load(sys.stdin):
        client = MlflowClient(address)
        run = client.get_run(run_id).info
        if run.lifecycle_stage == "active" and (insists or run.status == "RUNNING"):
            client.set_terminated(run_id, status)
