# To change any of these settings Batch replaces the instances, and ends the jobs that still run six hours later.
# The provider allows no longer grace. So a change waits until the pool is idle, when it has no instance.

data "aws_instances" "busy" {
  instance_tags        = { Name = var.name }
  instance_state_names = ["pending", "running"]
}

resource "terraform_data" "last_update" {
  triggers_replace = [
    var.instance_type,
    var.instance_profile_arn,
    var.security_group_ids,
    var.tags,
    local.subnet[*].id,
    local.placement_group,
    local.image_id,
    aws_launch_template.this.latest_version,
  ]
  input = var.update_while_busy ? 0 : length(data.aws_instances.busy.ids)

  lifecycle {
    # So the count is taken only when a setting changes.
    ignore_changes = [input]

    postcondition {
      condition     = self.input == 0
      error_message = "This change replaces the instances of ${var.name}, and ${self.input} of them run now. Batch would end their gangs within six hours. Apply it when the pool is idle, or accept that with -var update_busy_pools=true."
    }
  }
}
