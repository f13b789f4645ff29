# Like ../queue, which it cannot call: Terraform computes a module's input for all pools at once, so
# one environment that Batch refuses would leave every pool without a queue.
resource "aws_batch_job_queue" "this" {
  name     = var.name
  state    = "ENABLED"
  priority = 1
  tags     = var.tags

  compute_environment_order {
    order               = 1
    compute_environment = aws_batch_compute_environment.this.arn
  }

  dynamic "job_state_time_limit_action" {
    for_each = {
      "CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY"           = var.capacity_timeout_seconds
      "MISCONFIGURATION:COMPUTE_ENVIRONMENT_MAX_RESOURCE" = 600
      "MISCONFIGURATION:JOB_RESOURCE_REQUIREMENT"         = 1800
    }

    content {
      state            = "RUNNABLE"
      action           = "CANCEL"
      reason           = job_state_time_limit_action.key
      max_time_seconds = job_state_time_limit_action.value
    }
  }
}

moved {
  from = module.queue.aws_batch_job_queue.this
  to   = aws_batch_job_queue.this
}
