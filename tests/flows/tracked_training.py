"""Reports to each tracker as a script would that knows nothing of gangs."""

import sys
import types

# Otherwise TensorBoard imports TensorFlow, if that is installed.
sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")


def train(directory, life):
    import mlflow
    import tensorboardX
    import wandb

    mlflow.set_experiment("digits")
    mlflow.start_run(run_name=f"started at {life}")
    mlflow.log_params({"rate": 0.1, "resumed_from": life})
    wandb.init(project="digits", tags=["mine"], config={"resumed_from": None})
    if life:
        wandb.config.update({"resumed_from": life})
    writer = tensorboardX.SummaryWriter(str(directory / "events"))
    for step in (2 * life, 2 * life + 1):
        mlflow.log_metric("loss", life, step)
        wandb.log({"loss": life})
        writer.add_scalar("loss", life, step)
    return writer


def what_trackers_have(directory):
    import glob
    import pathlib
    import struct

    import mlflow
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
    from wandb.proto.wandb_internal_pb2 import Record

    def records(path):
        """A LevelDB log, whose blocks have 32 KiB."""
        data, start, whole = pathlib.Path(path).read_bytes(), 7, b""
        while (start := start + (-start % 32768 if -start % 32768 < 7 else 0)) + 7 <= len(data):
            length, kind = struct.unpack_from("<HB", data, start + 4)
            whole, start = whole + data[start + 7 : start + 7 + length], start + 7 + length
            if kind in (1, 4) and start <= len(data):
                yield Record.FromString(whole)
                whole = b""

    client, events = mlflow.MlflowClient(), EventMultiplexer().AddRunsFromDirectory(directory).Reload()
    offline = [list(records(path)) for path in sorted(glob.glob("wandb/offline-run-*/*.wandb"))]
    return {
        "mlflow": [
            run.data.to_dictionary()
            | {"loss": sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, "loss"))}
            for run in client.search_runs([each.experiment_id for each in client.search_experiments()])
        ],
        "wandb_ids": [path[:-6].rpartition("/run-")[2] for path in glob.glob("wandb/offline-run-*/*.wandb")],
        "wandb_tags": [list(each.run.tags) for each in offline[-1] if each.HasField("run")][-1],
        "wandb_exits": [[each.exit.exit_code for each in run if each.HasField("exit")] for run in offline],
        "tensorboard": {
            run: {tag: [(e.step, e.value) for e in events.Scalars(run, tag)] for tag in tags["scalars"]}
            | {
                tag: [e.tensor_proto.string_val[0].decode() for e in events.Tensors(run, tag)]
                for tag in tags["tensors"]
            }
            for run, tags in events.Runs().items()
        },
    }
