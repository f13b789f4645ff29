import pytest
import torch
from frameworks.support import artifacts, digits, train_alone, two_listed_gpus
from gang_flow import gang_flow
from harness import EXAMPLES

pytestmark = pytest.mark.slow


def test_mirrored_workers_equal_one_process_in_an_image_without_torch(on_batch):
    on_batch.aws.define_image("no-torch", without=["torch"])
    on_batch.run(EXAMPLES / "tensorflow_mirrored.py", "--steps", 5, image="no-torch")
    nodes = artifacts(on_batch.workspace, "TensorFlowFlow", "train", "weights", "loss")

    model = torch.nn.Linear(64, 10)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    loss = train_alone(model, *digits(), [1.0] * 5)
    assert len(nodes) == 2
    for node in nodes:
        torch.testing.assert_close(list(map(torch.tensor, node["weights"])), [model.weight.T, model.bias])
        assert node["loss"] == pytest.approx(loss, rel=1e-4)


def test_an_image_without_tensorflow_names_the_extra(on_batch):
    on_batch.aws.define_image("no-tensorflow", without=["tensorflow"])
    flow = gang_flow(on_batch.workspace, nodes=1, framework="tensorflow")
    run = on_batch.run(flow, image="no-tensorflow", ok=False)
    assert "metaflow-multinode[tensorflow]" in run.root_cause


def test_each_rank_is_one_worker_with_one_gpu(local):
    body = """
        config = json.loads(os.environ["TF_CONFIG"])
        report([gang.rank, config, os.environ["CUDA_VISIBLE_DEVICES"], gang.device])
    """
    flow = gang_flow(local, body, framework="tensorflow", procs_per_node=2)
    ranks, configs, visible, devices = zip(
        *sorted(local.run(flow, "run", env=two_listed_gpus(local)).reports()), strict=True
    )
    workers = configs[0]["cluster"]["worker"]
    assert len(set(workers)) == 4
    assert list(configs) == [
        {"cluster": {"worker": workers}, "task": {"type": "worker", "index": rank}} for rank in ranks
    ]
    assert (visible, devices) == (("0", "0", "1", "1"), ("/GPU:0",) * 4)


def test_local_workers_listen_on_loopback_and_may_go_on_after_the_chief_has_returned(local):
    body = """
        import contextlib, psutil, socket, tensorflow as tf
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        for thread in threading.enumerate():
            if thread.name == "multinode-loopback":
                thread.join()
        (server,) = (each for each in psutil.Process().net_connections() if each.status == "LISTEN")
        with socket.socket(fileno=os.dup(server.fd)) as own:
            report(own.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).decode(), "DEVICE")
        with strategy.scope():
            weight = tf.Variable(3.0)
        pid = tf.constant(os.getpid() if gang.is_main else 0)
        chief = int(strategy.reduce("SUM", strategy.run(lambda: pid), axis=None))
        if not gang.is_main:
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(chief).wait()
            report(float(tf.function(lambda: weight * 2)()))
    """
    run = local.run(gang_flow(local, body, framework="tensorflow"), "run")
    assert run.result == 6 and run.reports("DEVICE") == ["lo\0"] * 2
