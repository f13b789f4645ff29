toplevel = "step_task"
