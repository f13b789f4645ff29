"""Watches the Trainer of an example, and ends its ranks at the steps that FAULTS names.

FAULTS has one `step:how` for each start of the ranks, counted over rounds and attempts.
"""

import json
import math
import os
import signal
import time

from metaflow import current


def report(label, value):
    print(f"\n{label}", json.dumps(value), flush=True)


def at_step(step, is_saving=False):
    gang = current.multinode
    fault = [*os.environ.get("FAULTS", "").split(), "", "", ""][gang.restart_count + 2 * current.retry_count]
    when, _, how = fault.partition(":")
    if gang.rank != 1 or when != str(step) or is_saving != (how == "save"):
        return
    report("FAULT", fault)
    if how == "stop":
        # Until the request has arrived, since the training would be over long before.
        while not gang._link._stop_switch._is_held and gang._link._stop_switch._first_true == math.inf:
            time.sleep(0.05)
        return
    os.kill(os.getpid(), signal.SIGKILL)


def report_weights(model):
    weights = [value for tensor in model.state_dict().values() for value in tensor.flatten().tolist()]
    report("WEIGHTS", hash(tuple(weights)))


def for_hugging_face():
    from transformers import Trainer, TrainerCallback

    save_rng_state = Trainer._save_rng_state

    def in_the_middle_of_a_save(trainer, directory):
        current.multinode.barrier()  # Rank 0 has written the weights.
        at_step(trainer.state.global_step, is_saving=True)
        save_rng_state(trainer, directory)

    Trainer._save_rng_state = in_the_middle_of_a_save

    class Probe(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            report("START", state.global_step)

        def on_step_begin(self, args, state, control, **_):
            at_step(state.global_step)

        def on_epoch_end(self, args, state, control, model, **_):
            if state.global_step == state.max_steps:
                report_weights(model)

        def on_train_end(self, args, state, control, model, **_):
            report("BEST", [state.best_global_step, state.global_step])
            report_weights(model)

    return Probe()


def for_lightning():
    from lightning import Callback

    class Probe(Callback):
        def on_train_start(self, trainer, module):
            report("START", trainer.global_step)

        def on_train_batch_start(self, trainer, *_):
            at_step(trainer.global_step)

        def on_train_end(self, trainer, module):
            report_weights(module)

    return Probe()
