import json
import os
import time

from metaflow import Config, FlowSpec, Parameter, current, environment, multinode, project, step, timeout


def surroundings(flow):
    return [current.run_id, current.project_flow_name, current.namespace, flow.settings.word]


@project(name="gangs")
class ProjectFlow(FlowSpec):
    settings = Config("settings", default_value={"word": "default"})
    nodes = Parameter("nodes", default=1)
    gate = Parameter("gate", default="", help="The ranks run until this file exists")

    @step
    def start(self):
        self.items = list("abc"[: self.nodes])
        self.before = surroundings(self)
        self.next(self.train, foreach="items")

    @timeout(minutes=30)
    @environment(vars={"GREETING": "$.it's literal"})
    @multinode(framework="none", instance_type="p4d.24xlarge", procs_per_node=2)
    @step
    def train(self):
        print("training")
        while not os.path.exists(self.gate):
            time.sleep(0.1)
        if current.multinode.local_rank == 0:
            self.node = [self.input, current.multinode.rank, current.multinode.world_size]
        self.attempt = current.retry_count
        self.inside = surroundings(self)
        self.greeting = os.environ["GREETING"]
        self.next(self.join)

    @step
    def join(self, inputs):
        self.nodes_seen = [each.node for each in inputs]
        self.merge_artifacts(inputs, include=["before", "inside", "attempt", "greeting"])
        self.next(self.end)

    @step
    def end(self):
        names = ["nodes_seen", "before", "inside", "attempt", "greeting"]
        print("RESULT", json.dumps({name: getattr(self, name) for name in names}))


if __name__ == "__main__":
    ProjectFlow()
