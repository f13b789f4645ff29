# Every Batch job in the region logs to /aws/batch/job, which Batch creates. It holds other people's logs,
# so the stack never manages it. Earlier releases did: their state forgets it, and the group stays.

removed {
  from = aws_cloudwatch_log_group.jobs

  lifecycle {
    destroy = false
  }

  # `terraform destroy` ignores the line above, and would delete a group that no apply has forgotten yet.
  provisioner "local-exec" {
    when    = destroy
    command = "echo /aws/batch/job holds the logs of all Batch jobs, and is kept. Run terraform state rm on this resource, and destroy again. && exit 1"
  }
}

locals {
  log_group = "/aws/batch/job"
}

data "aws_cloudwatch_log_groups" "batch" {
  log_group_name_prefix = local.log_group
}

data "aws_cloudwatch_log_group" "found" {
  for_each = setintersection(data.aws_cloudwatch_log_groups.batch.log_group_names, [local.log_group])

  name = each.key
}

# Only the account's owner knows whether someone has come to rely on the expiry that those releases set.
check "job_logs_have_no_expiry_of_ours" {
  assert {
    condition = alltrue([
      for group in data.aws_cloudwatch_log_group.found : group.retention_in_days == 0 || !contains(keys(group.tags), local.stack_tag)
    ])
    error_message = "An earlier release set an expiry on ${local.log_group}, which deletes the logs of every Batch job in ${local.region}. Lift it with `aws logs delete-retention-policy --log-group-name ${local.log_group}`, or keep it and remove the group's tag ${local.stack_tag}."
  }
}
