import json

from metaflow import FlowSpec, current, multinode, step


class ShapesFlow(FlowSpec):
    """One branch has a gang for each item of an outer foreach."""

    @step
    def start(self):
        self.next(self.left, self.right)

    @step
    def left(self):
        self.next(self.join)

    @step
    def right(self):
        self.words = ["ab", "c"]
        self.next(self.spell, foreach="words")

    @step
    def spell(self):
        self.letters = list(self.input)
        self.next(self.train, foreach="letters")

    @multinode(framework="none")
    @step
    def train(self):
        self.node = [self.input, current.multinode.num_nodes, [each[0] for each in self.foreach_stack()]]
        self.next(self.join_letters)

    @step
    def join_letters(self, inputs):
        self.nodes = [each.node for each in inputs]
        self.next(self.join_words)

    @step
    def join_words(self, inputs):
        # On Step Functions, the join of an ordinary foreach gets its inputs in any order.
        self.gangs = sorted(each.nodes for each in inputs)
        self.next(self.join)

    @step
    def join(self, inputs):
        print("RESULT", json.dumps(inputs.join_words.gangs))
        self.next(self.end)

    @step
    def end(self):
        pass


if __name__ == "__main__":
    ShapesFlow()
