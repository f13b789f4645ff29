"""Tune a small language model with LoRA and Hugging Face's Trainer, which keeps its own checkpoints.

After a restart, a retry or `resume`, training goes on from the last of them.

python hugging_face.py run
python hugging_face.py card view train
"""

from metaflow import FlowSpec, Parameter, card, current, multinode, retry, step

from metaflow_extensions.multinode.api import download_folder

TEXT = (
    b"A gang starts all of its nodes together. Each node runs one rank for every GPU. The ranks share their "
    b"gradients after each step, and the join gets one input from every node. When a rank fails, all ranks "
    b"start again on the same nodes. When a node is lost, the step is retried on new ones. Either way the "
    b"folder holds the last checkpoint, so that little work is lost. The next step loads the best model."
)
TOKENS = 16


def make_rows():
    """Rows to train on, and rows to evaluate on. A token is a byte."""
    import torch

    tokens = torch.tensor(list(TEXT[: 24 * TOKENS])).view(-1, TOKENS)
    labels = tokens.clone()
    labels[:, 0] = -100  # Nothing predicts the first token, so it must not count in the mean loss.
    rows = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
    return rows[:16], rows[16:]


def make_model():
    """A GPT-2 that needs no download. Your own would come from `from_pretrained`."""
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel, set_seed

    set_seed(0)
    sizes = {"vocab_size": 128, "n_positions": TOKENS, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=False)
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn", "c_fc"], modules_to_save=["lm_head"])
    return get_peft_model(GPT2LMHeadModel(config), lora)


class HuggingFaceFlow(FlowSpec):
    epochs = Parameter("epochs", default=6)

    @step
    def start(self):
        self.nodes = [0, 1]
        self.next(self.train, foreach="nodes")

    @card(type="multinode")
    @retry(times=1, minutes_between_retries=0)
    @multinode(procs_per_node=1, max_restarts=1)
    @step
    def train(self):
        from transformers import Trainer, TrainingArguments
        from transformers.trainer_utils import get_last_checkpoint

        gang = current.multinode

        arguments = TrainingArguments(
            output_dir=gang.folder(),
            num_train_epochs=self.epochs,
            per_device_train_batch_size=2,
            learning_rate=0.03,
            lr_scheduler_type="constant",
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=5,
            save_steps=5,
            save_total_limit=2,
            load_best_model_at_end=True,
            ddp_find_unused_parameters=False,
            report_to="none",
            disable_tqdm=True,
        )
        model, (rows, held_out) = make_model(), make_rows()
        trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=held_out)
        trainer.train(resume_from_checkpoint=get_last_checkpoint(gang.folder()))
        if gang.is_main:
            model.merge_and_unload().save_pretrained(gang.folder() / "final")
        self.best_loss = trainer.state.best_metric
        self.next(self.join)

    @step
    def join(self, inputs):
        import torch
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(download_folder(inputs[0]) / "final")
        self.loss = model(**torch.utils.data.default_collate(make_rows()[1])).loss.item()
        self.best_loss = inputs[0].best_loss
        self.next(self.end)

    @step
    def end(self):
        print(f"held-out loss: {self.loss:.4f}, and the best in training: {self.best_loss:.4f}")


if __name__ == "__main__":
    HuggingFaceFlow()
