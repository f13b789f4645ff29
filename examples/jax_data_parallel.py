"""Train with JAX on one array that is spread over the devices of all ranks.

python jax_data_parallel.py run
"""

from metaflow import FlowSpec, Parameter, current, multinode, step


class JaxFlow(FlowSpec):
    steps = Parameter("steps", default=30)

    @step
    def start(self):
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        self.x, self.y = images[:1600].astype("float32") / 16, labels[:1600]
        self.nodes = [0, 1]
        self.next(self.train, foreach="nodes")

    @multinode(framework="jax")
    @step
    def train(self):
        import jax
        import jax.numpy as jnp
        import numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        gang = current.multinode
        by_rows = NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows"))
        mine = slice(gang.rank, None, gang.world_size)
        x, y = (jax.make_array_from_process_local_data(by_rows, part[mine]) for part in (self.x, self.y))

        def mean_loss(weights, x, y):
            scores = jax.nn.log_softmax(x @ weights["kernel"] + weights["bias"])
            return -jnp.sum(scores * jax.nn.one_hot(y, 10)) / len(y)

        @jax.jit
        def train_step(weights, x, y):
            loss, gradients = jax.value_and_grad(mean_loss)(weights, x, y)
            return loss, jax.tree.map(jnp.subtract, weights, gradients)

        weights = {"kernel": np.zeros((64, 10), "float32"), "bias": np.zeros(10, "float32")}
        for _ in range(self.steps):
            loss, weights = train_step(weights, x, y)
            gang.log(loss=loss)
        self.weights, self.loss = jax.device_get(weights), float(loss)
        self.next(self.join)

    @step
    def join(self, inputs):
        self.weights, self.loss = inputs[0].weights, inputs[0].loss
        self.next(self.end)

    @step
    def end(self):
        print(f"training loss: {self.loss:.3f}")


if __name__ == "__main__":
    JaxFlow()
